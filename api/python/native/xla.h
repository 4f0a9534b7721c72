#ifndef SOFTDOT_PYTHON_XLA_H
#define SOFTDOT_PYTHON_XLA_H

#include <Python.h>

/* A dict from JAX's platform names to capsules with the handlers for XLA's FFI. */
PyObject *xla_handlers(void);

#endif
