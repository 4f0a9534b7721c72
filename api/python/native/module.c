/* softdot._native; softdot/_native.pyi documents it. It is written against CPython's stable ABI
 * directly, because on a small GPU tensor the cost of the call is all the time there is. */
#include "arrays.h"
#include "contexts.h"
#include "xla.h"

static PyObject *throw_for(softdot_status status, const char *message) {
    PyErr_SetString(status == SOFTDOT_ERROR_DTYPE ? PyExc_TypeError
                    : status == SOFTDOT_ERROR_ARGUMENT || status == SOFTDOT_ERROR_LOCATION
                        ? PyExc_ValueError
                    : status == SOFTDOT_ERROR_OUT_OF_MEMORY ? PyExc_MemoryError
                                                            : PyExc_RuntimeError,
                    message);
    return NULL;
}

/* ---- Bindings ---- */

#define NAME(name) #name,
static const char *const call_names[] = {CALLS(NAME) NULL},
                         *const option_names[] = {OPTIONS(NAME) NULL},
                         *const array_names[] = {ARRAYS(NAME) NULL};

/* The number of names, if it is none of them. */
static uint8_t number_of(PyObject *name, const char *const *names) {
    uint8_t number = 0;
    while (names[number] &&
           (!PyUnicode_Check(name) || PyUnicode_CompareWithASCIIString(name, names[number]) != 0))
        number++;
    return number;
}

static uint8_t number_all(PyObject *tuple, const char *const *names, uint8_t *numbers) {
    const Py_ssize_t count = PyTuple_Size(tuple);
    for (Py_ssize_t i = 0; i < count && i < MOST_ARGUMENTS; i++)
        numbers[i] = number_of(PyTuple_GetItem(tuple, i), names);
    return (uint8_t)sd_min(count, UINT8_MAX);
}

static PyObject *bind(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *call, *options, *arrays;
    binding b = {0};
    if (!PyArg_ParseTuple(args, "UO!O!b", &call, &PyTuple_Type, &options, &PyTuple_Type, &arrays,
                          &b.inputs))
        return NULL;
    b.call = number_of(call, call_names);
    b.options = number_all(options, option_names, b.option);
    b.arrays = number_all(arrays, array_names, b.array);
    if (!binding_in(&b, sizeof b))
        return PyErr_Format(PyExc_ValueError, "there is no call %R with arrays %R", call, arrays);
    return PyBytes_FromStringAndSize((const char *)&b, sizeof b);
}

/* ---- Calls ---- */

typedef struct invocation {
    request r;
    borrowed arrays[MOST_ARGUMENTS];
    int held;
    PyObject *allocate, *scratch; /* the caller's function, and what it returned */
    PyThreadState *state;         /* while the GIL is released */
} invocation;

static void *allocate_scratch(void *allocator, size_t bytes) {
    invocation *call = allocator;
    PyEval_RestoreThread(call->state);
    call->scratch = PyObject_CallFunction(call->allocate, "in", call->r.device, (Py_ssize_t)bytes);
    borrowed memory = {.device = ON_HOST};
    const bool lent = call->scratch && borrow(call->scratch, true, -1, &memory);
    give_back(&memory); /* `scratch` keeps it alive */
    call->state = PyEval_SaveThread();
    return lent ? memory.view.data : NULL;
}

static bool read_options(const binding *b, PyObject *options, request *r) {
    for (int i = 0; i < b->options; i++) {
        PyObject *value = PyTuple_GetItem(options, i);
        if (!value)
            return false;
        if (b->option[i] == OPTION_COUNT || value == Py_False)
            continue;
        const double number =
            PyLong_Check(value) ? PyLong_AsDouble(value) : PyFloat_AsDouble(value);
        if (number == -1 && PyErr_Occurred())
            return false;
        r->option[b->option[i]] = number;
    }
    return true;
}

/* The first array decides the device. */
static bool read_arrays(const binding *b, PyObject *arrays, invocation *call) {
    request *r = &call->r;
    for (int i = 0; i < b->arrays; i++) {
        PyObject *exported = PyList_GetItem(arrays, i);
        if (exported == Py_None)
            continue;
        borrowed *array = &call->arrays[call->held];
        if (!exported)
            return false;
        call->held++;
        if (!borrow(exported, i >= b->inputs, r->exec.dry_run ? i : -1, array))
            return false;
        if (array->device != call->arrays[0].device) {
            PyErr_SetString(PyExc_ValueError, "the arrays of one call must be on one device");
            return false;
        }
        r->device = array->device;
        r->array[b->array[i]] = &array->view;
    }
    return true;
}

static bool read_call(PyObject *const *args, Py_ssize_t count, invocation *call) {
    const binding *b = count == 6 && PyBytes_Check(args[0])
                           ? binding_in(PyBytes_AsString(args[0]), (size_t)PyBytes_Size(args[0]))
                           : NULL;
    if (!b) {
        PyErr_SetString(PyExc_TypeError, "these are not the arguments of a call");
        return false;
    }
    request *r = &call->r;
    r->call = b->call;
    r->exec.stream = PyLong_AsVoidPtr(args[3]);
    r->threads = (int)PyLong_AsLong(args[4]);
    call->allocate = args[5];
    if (call->allocate != Py_None)
        r->exec.allocate = allocate_scratch, r->exec.allocator = call;
    return !PyErr_Occurred() && read_options(b, args[1], r) && read_arrays(b, args[2], call);
}

static bool perform(PyObject *const *args, Py_ssize_t count, softdot_plan *dry_run) {
    invocation call;
    call.r = (request){.device = ON_HOST, .exec = {sizeof call.r.exec, .dry_run = dry_run}};
    call.held = 0, call.scratch = NULL;
    bool ok = read_call(args, count, &call);
    if (ok) {
        const char *message;
        call.state = PyEval_SaveThread();
        const softdot_status status = run_request(&call.r, &message);
        PyEval_RestoreThread(call.state);
        /* An allocator's own exception says more. */
        ok = status == SOFTDOT_OK || (!PyErr_Occurred() && throw_for(status, message));
    }
    Py_XDECREF(call.scratch);
    while (call.held > 0)
        give_back(&call.arrays[--call.held]);
    return ok;
}

static PyObject *run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    return perform(args, count, NULL) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *plan(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    softdot_plan planned = SOFTDOT_PLAN_INIT;
    return perform(args, count, &planned) ? PyUnicode_FromString(planned.kernel) : NULL;
}

/* ---- Facts ---- */

static PyObject *devices(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *names = PyList_New(softdot_device_count());
    for (int i = 0; names && softdot_device_name(i); i++) {
        PyObject *name = PyUnicode_FromString(softdot_device_name(i));
        if (!name || PyList_SetItem(names, i, name) != 0)
            Py_CLEAR(names);
    }
    return names;
}

static PyObject *describe(PyObject *module, PyObject *args) {
    (void)module;
    int device, threads = 0;
    if (!PyArg_ParseTuple(args, "i|i", &device, &threads))
        return NULL;
    const softdot_context *ctx = NULL;
    const softdot_status status = context_for(device < 0 ? ON_HOST : device, threads, &ctx);
    return status == SOFTDOT_OK
               ? Py_BuildValue("si", softdot_describe(ctx), softdot_thread_count(ctx))
               : throw_for(status, softdot_last_error());
}

static PyObject *dtypes(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
#define FORMAT(...) "(sisiin)"
#define ROW(arg, type, name, kind, bits, element, block, scale)                                    \
    , name, SOFTDOT_##type, #kind, SOFTDOT_##element, SOFTDOT_##scale,                             \
        (Py_ssize_t)softdot_row_bytes(SOFTDOT_##type, SOFTDOT_MX_BLOCK)
    return Py_BuildValue("[" SD_DTYPES(FORMAT, 0) "]" SD_DTYPES(ROW, 0));
}

static PyObject *handlers(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
#ifdef SOFTDOT_HAVE_XLA
    return xla_handlers();
#else
    return PyDict_New();
#endif
}

static PyMethodDef methods[] = {
    {"bind", bind, METH_VARARGS, NULL},
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {"plan", (PyCFunction)(void (*)(void))plan, METH_FASTCALL, NULL},
    {"devices", devices, METH_NOARGS, NULL},
    {"describe", describe, METH_VARARGS, NULL},
    {"dtypes", dtypes, METH_NOARGS, NULL},
    {"xla_handlers", handlers, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "softdot._native",
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { // NOLINT(bugprone-reserved-identifier)
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "version", softdot_version()) != 0 ||
                   PyModule_AddIntConstant(module, "SWIZZLED", SWIZZLED) != 0))
        Py_CLEAR(module);
    return module;
}
