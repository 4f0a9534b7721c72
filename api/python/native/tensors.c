#include "tensors.h"

#include "call.h"

/* DLPack's table of C functions, which describes a tensor without making a capsule. */
typedef struct dlpack_exchange {
    uint32_t major, minor;
    const void *earlier;
    void (*unused[3])(void);
    int (*describe)(void *object, dlpack_tensor *tensor);
} dlpack_exchange;

static struct {
    PyObject *tensor, *parameter, *to_dlpack, *stream_of, *thread_count, *allocate;
    const dlpack_exchange *exchange;                              /* NULL before PyTorch 2.10 */
    PyObject *is_neg, *storage, *nbytes, *offset, *requires_grad; /* names of attributes */
} torch;

PyObject *meet_torch(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *exchange;
    if (!PyArg_ParseTuple(args, "OOOOOOO", &torch.tensor, &torch.parameter, &exchange,
                          &torch.to_dlpack, &torch.stream_of, &torch.thread_count, &torch.allocate))
        return NULL;
    Py_INCREF(args); /* and with it all of these, for good */
    const char *name = "dlpack_exchange_api";
    const dlpack_exchange *table =
        PyCapsule_IsValid(exchange, name) ? PyCapsule_GetPointer(exchange, name) : NULL;
    torch.exchange = table && table->major == 1 && table->describe ? table : NULL;
    PyObject **const names[] = {&torch.is_neg, &torch.storage, &torch.nbytes, &torch.offset,
                                &torch.requires_grad};
    const char *const texts[] = {"is_neg", "untyped_storage", "nbytes", "storage_offset",
                                 "requires_grad"};
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++)
        if (!(*names[i] = PyUnicode_InternFromString(texts[i])))
            return NULL;
    return Py_NewRef(Py_None);
}

/* Consumes a new reference to an integer or a bool. Gives -1 for NULL. */
static int64_t value_of(PyObject *result) {
    const int64_t value = result ? PyLong_AsLongLong(result) : -1;
    Py_XDECREF(result);
    return value;
}

static PyObject *ask(PyObject *object, PyObject *method) {
    return object ? PyObject_CallMethodObjArgs(object, method, NULL) : NULL;
}

/* The tensor outlives the call, so its memory needs no capsule to keep it. */
static bool describe(PyObject *x, borrowed *to) {
    dlpack_tensor described;
    if (torch.exchange)
        return torch.exchange->describe(x, &described) == 0 && borrow_dlpack(&described, to);
    PyObject *capsule = PyObject_CallFunctionObjArgs(torch.to_dlpack, x, NULL);
    const dlpack_tensor *held = capsule ? PyCapsule_GetPointer(capsule, "dltensor") : NULL;
    const bool ok = held && borrow_dlpack(held, to);
    Py_XDECREF(capsule);
    return ok;
}

typedef enum outcome { FAILED, DECLINED, DONE } outcome;

/* Declines anything that only the dispatcher can serve or refuse, and may leave an exception. */
static outcome borrow_plain(PyObject *x, borrowed *to) {
    PyObject *type = (PyObject *)Py_TYPE(x);
    if ((type != torch.tensor && type != torch.parameter) || value_of(ask(x, torch.is_neg)) != 0)
        return DECLINED;
    PyObject *storage = ask(x, torch.storage);
    const int64_t bytes = value_of(ask(storage, torch.nbytes));
    Py_XDECREF(storage);
    const int64_t offset = bytes < 0 ? -1 : value_of(ask(x, torch.offset));
    if (offset < 0)
        return DECLINED;
    if (!describe(x, to)) {
        PyObject *kind, *error, *traceback;
        PyErr_Fetch(&kind, &error, &traceback);
        const bool is_meta = value_of(PyObject_GetAttrString(x, "is_meta")) != 0;
        PyErr_Restore(kind, error, traceback);
        return is_meta ? DECLINED : FAILED;
    }
    /* A tensor that autograd knows to be zeros has no address either, but is no mistake. */
    const uintptr_t address = (uintptr_t)to->view.data;
    const bool lacks_memory =
        !address || address == (uintptr_t)(offset * sd_unit_bytes(to->view.dtype));
    if (lacks_memory && value_of(PyObject_CallMethod(x, "_is_zerotensor", NULL)) != 0)
        return DECLINED;
    if (address % (uintptr_t)sd_unit_bytes(to->view.dtype))
        return DECLINED;
    return check_storage(&to->view, bytes, offset) ? DONE : FAILED;
}

/* Reads the caller's tensors, which are the arguments from `first` on. */
static outcome read_given(invocation *call, PyObject *tensors, int first, bool *requires_grad) {
    const int end = first ? call->binding->arrays : call->binding->inputs;
    for (int i = first; i < end; i++) {
        PyObject *x = PyTuple_GetItem(tensors, i - first);
        if (!x)
            return FAILED;
        if (x == Py_None)
            continue;
        const outcome read = borrow_plain(x, next_array(call));
        if (read == DECLINED)
            PyErr_Clear();
        if (read != DONE)
            return read;
        if (!use_array(call, i))
            return FAILED;
        *requires_grad |= value_of(PyObject_GetAttr(x, torch.requires_grad)) == 1;
    }
    return DONE;
}

static bool read_fresh(invocation *call, PyObject *results) {
    for (int i = call->binding->inputs; i < call->binding->arrays; i++) {
        PyObject *y = PyTuple_GetItem(results, i - call->binding->inputs);
        if (y != Py_None && !(y && describe(y, next_array(call)) && use_array(call, i)))
            return false;
    }
    return true;
}

static bool find_place(invocation *call) {
    request *r = &call->r;
    if (r->device == ON_HOST) {
        r->threads = (int)value_of(PyObject_CallNoArgs(torch.thread_count));
    } else {
        PyObject *stream = PyObject_CallFunction(torch.stream_of, "i", r->device);
        r->exec.stream = stream ? PyLong_AsVoidPtr(stream) : NULL;
        Py_XDECREF(stream);
        call->allocate = torch.allocate;
    }
    return !PyErr_Occurred();
}

enum { BINDING, OPTION_VALUES, INPUTS, OUT, MAKE_RESULTS, FRAMEWORK, MAY_REQUIRE_GRAD, ARGUMENTS };

static PyObject *run_started(invocation *call, PyObject *const *args) {
    const bool has_out = args[OUT] != Py_None;
    bool requires_grad = false;
    outcome read = read_given(call, args[INPUTS], 0, &requires_grad);
    if (read == DONE && has_out)
        read = read_given(call, args[OUT], call->binding->inputs, &requires_grad);
    if (read == FAILED)
        return NULL;
    if (read == DECLINED || (requires_grad && args[MAY_REQUIRE_GRAD] != Py_True))
        return Py_NewRef(Py_None);
    PyObject *results = has_out
                            ? Py_NewRef(args[OUT])
                            : PyObject_CallFunctionObjArgs(args[MAKE_RESULTS], args[FRAMEWORK],
                                                           args[INPUTS], args[OPTION_VALUES], NULL);
    const bool ok =
        results && (has_out || read_fresh(call, results)) && find_place(call) && run_call(call);
    PyObject *pair = ok ? PyTuple_Pack(2, results, requires_grad ? Py_True : Py_False) : NULL;
    Py_XDECREF(results);
    return pair;
}

PyObject *run_tensors(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != ARGUMENTS || !torch.requires_grad)
        return PyErr_Format(PyExc_TypeError, "these are not the arguments of a call on tensors");
    invocation call;
    PyObject *pair =
        start_call(&call, args[BINDING], args[OPTION_VALUES]) ? run_started(&call, args) : NULL;
    end_call(&call);
    return pair;
}
