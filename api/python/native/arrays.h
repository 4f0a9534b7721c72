/* Python objects as views, with no copy. */
#ifndef SOFTDOT_PYTHON_ARRAYS_H
#define SOFTDOT_PYTHON_ARRAYS_H

#include <Python.h>

#include "request.h"

/* The start of what a capsule named "dltensor" points to, as DLPack's ABI lays it out. */
typedef struct dlpack_tensor {
    void *data;
    int32_t device_type, device_id, rank;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    const int64_t *shape, *strides; /* in elements; NULL strides mean row-major */
    uint64_t byte_offset;
} dlpack_tensor;

typedef struct borrowed {
    softdot_tensor view;
    int device;
    Py_buffer buffer; /* its obj is NULL unless the buffer protocol was used */
} borrowed;

/* `exported` is one of the tuples that softdot/_native.pyi describes. A shape has no memory behind
 * it, and gets an address that `slot` keeps apart from the others; a negative slot refuses shapes.
 * Returns false with an exception set. Either way `to`, which starts empty, must be given back. */
bool borrow(PyObject *exported, bool writable, int slot, borrowed *to);
void give_back(borrowed *array);

/* The same with the dtype that DLPack gives. */
bool borrow_dlpack(const dlpack_tensor *t, borrowed *to);

/* PyTorch lets a storage shrink under its views, as FSDP does to free a parameter. The view starts
 * `offset` items into a storage of `bytes`. */
bool check_storage(const softdot_tensor *view, int64_t bytes, int64_t offset);

#endif
