/* Calls on PyTorch tensors that are plain memory. On a small tensor the host's time is all there
 * is, and reading the tensors here takes half of what Python would. softdot/_native.pyi documents
 * both functions. */
#ifndef SOFTDOT_PYTHON_TENSORS_H
#define SOFTDOT_PYTHON_TENSORS_H

#include <Python.h>

PyObject *meet_torch(PyObject *module, PyObject *args);
PyObject *run_tensors(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
