/* softdot._native; softdot/_native.pyi documents it. It is written against CPython's stable ABI
 * directly, because on a small GPU tensor the cost of the call is all the time there is. */
#include "arrays.h"
#include "xla.h"

#define LEADING (3 + REQUEST_OPTIONS) /* arguments before the arrays */

static PyObject *throw_for(softdot_status status, const char *message) {
    PyErr_SetString(status == SOFTDOT_ERROR_DTYPE ? PyExc_TypeError
                    : status == SOFTDOT_ERROR_ARGUMENT || status == SOFTDOT_ERROR_LOCATION
                        ? PyExc_ValueError
                    : status == SOFTDOT_ERROR_OUT_OF_MEMORY ? PyExc_MemoryError
                                                            : PyExc_RuntimeError,
                    message);
    return NULL;
}

static bool read_leading(PyObject *const *args, Py_ssize_t count, request *r) {
    const long op = count > 0 ? PyLong_AsLong(args[0]) : -1;
    if (op < 0 || op >= OPERATIONS || count != LEADING + 2 * arrays_of[op]) {
        PyErr_SetString(PyExc_TypeError, "these are not the arguments of an operation");
        return false;
    }
    r->op = (operation)op;
    r->stream = PyLong_AsVoidPtr(args[1]);
    r->scale = PyErr_Occurred() ? 0 : PyFloat_AsDouble(args[2]);
    for (int i = 0; i < REQUEST_OPTIONS && !PyErr_Occurred(); i++) {
        int beyond;
        r->options[i] = PyLong_AsLongLongAndOverflow(args[3 + i], &beyond);
        if (beyond)
            r->options[i] = beyond > 0 ? INT64_MAX : INT64_MIN;
    }
    return !PyErr_Occurred();
}

/* Borrows array `index`, unless it is None. The first one decides the device. */
static bool read_array(PyObject *const *pair, int index, request *r, borrowed *array) {
    const long dtype = PyLong_AsLong(pair[1]);
    if (pair[0] == Py_None || PyErr_Occurred())
        return !PyErr_Occurred();
    if (!r->dry_run && PyTuple_Check(pair[0])) {
        PyErr_SetString(PyExc_TypeError, "a shape can stand for an array only in a plan");
        return false;
    }
    const bool output = index >= arrays_of[r->op] - outputs_of[r->op];
    if (!borrow(pair[0], (softdot_dtype)dtype, output, index, array))
        return false;
    if (index > 0 && array->device != r->device) {
        PyErr_SetString(PyExc_ValueError, "the arrays of one call must be on one device");
        return false;
    }
    r->device = array->device;
    r->arrays[index] = array->view;
    return true;
}

static bool perform(PyObject *const *args, Py_ssize_t count, softdot_plan *dry_run) {
    request r = {.device = ON_HOST, .dry_run = dry_run};
    if (!read_leading(args, count, &r))
        return false;
    borrowed arrays[REQUEST_ARRAYS];
    bool ok = true;
    int held = 0;
    for (; ok && held < arrays_of[r.op]; held++) {
        arrays[held].buffer.obj = NULL;
        ok = read_array(args + LEADING + (ptrdiff_t)2 * held, held, &r, &arrays[held]);
    }
    if (ok) {
        const char *message;
        PyThreadState *state = PyEval_SaveThread();
        const softdot_status status = run_request(&r, &message);
        PyEval_RestoreThread(state);
        ok = status == SOFTDOT_OK || throw_for(status, message);
    }
    while (held > 0)
        give_back(&arrays[--held]);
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
    int device;
    if (!PyArg_ParseTuple(args, "i", &device))
        return NULL;
    const softdot_context *ctx = NULL;
    const softdot_status status = context_for(device < 0 ? ON_HOST : device, &ctx);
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
    if (module && PyModule_AddStringConstant(module, "version", softdot_version()) != 0)
        Py_CLEAR(module);
    return module;
}
