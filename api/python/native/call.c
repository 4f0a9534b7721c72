#include "call.h"

PyObject *throw_for(softdot_status status, const char *message) {
    PyErr_SetString(status == SOFTDOT_ERROR_DTYPE ? PyExc_TypeError
                    : status == SOFTDOT_ERROR_ARGUMENT || status == SOFTDOT_ERROR_LOCATION
                        ? PyExc_ValueError
                    : status == SOFTDOT_ERROR_OUT_OF_MEMORY ? PyExc_MemoryError
                                                            : PyExc_RuntimeError,
                    message);
    return NULL;
}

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

bool start_call(invocation *call, PyObject *bound, PyObject *options) {
    call->r = (request){.device = ON_HOST, .exec = SOFTDOT_EXEC_INIT};
    call->held = 0, call->allocate = call->scratch = NULL;
    call->binding = PyBytes_Check(bound)
                        ? binding_in(PyBytes_AsString(bound), (size_t)PyBytes_Size(bound))
                        : NULL;
    if (!call->binding) {
        PyErr_SetString(PyExc_TypeError, "the first argument is no binding");
        return false;
    }
    call->r.call = call->binding->call;
    return read_options(call->binding, options, &call->r);
}

void end_call(invocation *call) {
    Py_XDECREF(call->scratch);
    while (call->held > 0)
        give_back(&call->arrays[--call->held]);
}

borrowed *next_array(invocation *call) {
    borrowed *array = &call->arrays[call->held++];
    *array = (borrowed){.device = ON_HOST};
    return array;
}

bool use_array(invocation *call, int index) {
    borrowed *array = &call->arrays[call->held - 1];
    if (array->device != call->arrays[0].device) {
        PyErr_SetString(PyExc_ValueError, "the arrays of one call must be on one device");
        return false;
    }
    call->r.device = array->device;
    call->r.array[call->binding->array[index]] = &array->view;
    return true;
}

bool run_call(invocation *call) {
    if (call->allocate)
        call->r.exec.allocate = allocate_scratch, call->r.exec.allocator = call;
    const char *message;
    call->state = PyEval_SaveThread();
    const softdot_status status = run_request(&call->r, &message);
    PyEval_RestoreThread(call->state);
    /* An allocator's own exception says more. */
    return status == SOFTDOT_OK || (!PyErr_Occurred() && throw_for(status, message));
}

/* ---- Arrays that Python has exported ---- */

enum { BINDING, OPTION_VALUES, EXPORTED, STREAM, THREADS, ALLOCATE, ARGUMENTS };

static bool read_exported(invocation *call, PyObject *const *args) {
    request *r = &call->r;
    r->exec.stream = PyLong_AsVoidPtr(args[STREAM]);
    r->threads = (int)PyLong_AsLong(args[THREADS]);
    call->allocate = args[ALLOCATE] == Py_None ? NULL : args[ALLOCATE];
    bool ok = !PyErr_Occurred();
    for (int i = 0; ok && i < call->binding->arrays; i++) {
        PyObject *exported = PyList_GetItem(args[EXPORTED], i);
        const bool writable = i >= call->binding->inputs;
        ok = exported == Py_None ||
             (exported && borrow(exported, writable, r->exec.dry_run ? i : -1, next_array(call)) &&
              use_array(call, i));
    }
    return ok;
}

static bool perform(PyObject *const *args, Py_ssize_t count, softdot_plan *dry_run) {
    if (count != ARGUMENTS) {
        PyErr_SetString(PyExc_TypeError, "these are not the arguments of a call");
        return false;
    }
    invocation call;
    bool ok = start_call(&call, args[BINDING], args[OPTION_VALUES]);
    call.r.exec.dry_run = dry_run;
    ok = ok && read_exported(&call, args) && run_call(&call);
    end_call(&call);
    return ok;
}

PyObject *run_exported(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    return perform(args, count, NULL) ? Py_NewRef(Py_None) : NULL;
}

PyObject *plan_exported(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    softdot_plan planned = SOFTDOT_PLAN_INIT;
    return perform(args, count, &planned) ? PyUnicode_FromString(planned.kernel) : NULL;
}
