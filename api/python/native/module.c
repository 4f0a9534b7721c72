/* softdot._native; softdot/_native.pyi documents it. It is written against CPython's stable ABI
 * directly, because on a small GPU tensor the cost of the call is all the time there is. */
#include "call.h"
#include "contexts.h"
#include "tensors.h"
#include "xla.h"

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
    {"run", (PyCFunction)(void (*)(void))run_exported, METH_FASTCALL, NULL},
    {"plan", (PyCFunction)(void (*)(void))plan_exported, METH_FASTCALL, NULL},
    {"meet_torch", meet_torch, METH_VARARGS, NULL},
    {"run_tensors", (PyCFunction)(void (*)(void))run_tensors, METH_FASTCALL, NULL},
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
                   PyModule_AddIntConstant(module, "SWIZZLED", SWIZZLED) != 0 ||
                   PyModule_AddIntConstant(module, "BLOCK_ROWS", BLOCK_ROWS) != 0 ||
                   PyModule_AddIntConstant(module, "BLOCK_COLUMNS", BLOCK_COLUMNS) != 0 ||
                   PyModule_AddIntConstant(module, "LOSS_STATS", SOFTDOT_LOSS_STATS(0)) != 0 ||
                   PyModule_AddIntConstant(module, "MAX_TOP_K", SOFTDOT_MAX_TOP_K) != 0))
        Py_CLEAR(module);
    return module;
}
