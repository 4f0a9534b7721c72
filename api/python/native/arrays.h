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

/* `exported` is one of the tuples that softdot/_native.pyi describes. A shape has no memory behind
 * it, and gets an address that `slot` keeps apart from the others; a negative slot refuses shapes.
 * Returns false with an exception set. Either way `to` must be given back. */
bool borrow(PyObject *exported, bool writable, int slot, borrowed *to);
void give_back(borrowed *array);

#endif
