/* Python objects as views, with no copy. */
#ifndef SOFTDOT_PYTHON_ARRAYS_H
#define SOFTDOT_PYTHON_ARRAYS_H

#include <Python.h>

#include "request.h"

typedef struct borrowed {
    softdot_tensor view;
    int device;
    Py_buffer buffer; /* its obj is NULL unless the buffer protocol was used */
} borrowed;

/* `object` is a DLPack capsule, an object with the buffer protocol, or a tuple: a shape with no
 * memory behind it, for dry runs, at an address that `slot` keeps apart from the others. Returns
 * false with an exception set. Either way `to` must be given back. */
bool borrow(PyObject *object, softdot_dtype dtype, bool writable, int slot, borrowed *to);
void give_back(borrowed *array);

#endif
