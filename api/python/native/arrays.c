#include "arrays.h"

enum { DLPACK_CPU = 1, DLPACK_CUDA = 2, DLPACK_PINNED = 3, DLPACK_MANAGED = 13 };

/* All types but the numbers come as bytes. */
static Py_ssize_t item_bytes_of(softdot_dtype dtype) {
    return sd_is_number(dtype) ? sd_unit_bytes(dtype) : 1;
}

static bool start_view(borrowed *to, softdot_dtype dtype, Py_ssize_t rank, Py_ssize_t item_bytes) {
    if (rank > SOFTDOT_MAX_RANK) {
        PyErr_Format(PyExc_ValueError, "an array has %zd axes, but the limit is %d", rank,
                     SOFTDOT_MAX_RANK);
        return false;
    }
    if (item_bytes != item_bytes_of(dtype)) {
        PyErr_Format(PyExc_TypeError, "an array has items of %zd bytes, which its type does not",
                     item_bytes);
        return false;
    }
    to->view.dtype = dtype;
    to->view.rank = (int32_t)rank;
    return true;
}

static void make_row_major(softdot_tensor *view) {
    uint64_t stride = 1;
    for (int d = view->rank - 1; d >= 0; d--) {
        view->strides[d] = (int64_t)stride;
        stride *= (uint64_t)view->shape[d];
    }
}

static bool from_dlpack(const dlpack_tensor *t, softdot_dtype dtype, borrowed *to) {
    if (!t || !start_view(to, dtype, t->rank, t->type_bits * t->type_lanes / 8))
        return false;
    if (t->device_type == DLPACK_CUDA || t->device_type == DLPACK_MANAGED) {
        to->device = t->device_id;
    } else if (t->device_type != DLPACK_CPU && t->device_type != DLPACK_PINNED) {
        PyErr_Format(PyExc_ValueError,
                     "an array is on DLPack device type %d, but must be on the CPU or on CUDA",
                     t->device_type);
        return false;
    }
    to->view.data = t->data ? (char *)t->data + t->byte_offset : NULL;
    for (int d = 0; d < t->rank; d++) {
        to->view.shape[d] = t->shape[d];
        to->view.strides[d] = t->strides ? t->strides[d] : 0;
    }
    if (!t->strides)
        make_row_major(&to->view);
    return true;
}

bool borrow_dlpack(const dlpack_tensor *t, borrowed *to) {
    enum { SIGNED = 0, UNSIGNED = 1, FLOAT = 2, BRAIN_FLOAT = 4, BOOLEAN = 6 };
    switch (t->type_code << 8 | t->type_bits) {
    case UNSIGNED << 8 | 8: return from_dlpack(t, SOFTDOT_INT8, to);
    case SIGNED << 8 | 32: return from_dlpack(t, SOFTDOT_I32, to);
    case SIGNED << 8 | 64: return from_dlpack(t, SOFTDOT_I64, to);
    case FLOAT << 8 | 16: return from_dlpack(t, SOFTDOT_F16, to);
    case FLOAT << 8 | 32: return from_dlpack(t, SOFTDOT_F32, to);
    case FLOAT << 8 | 64: return from_dlpack(t, SOFTDOT_F64, to);
    case BRAIN_FLOAT << 8 | 16: return from_dlpack(t, SOFTDOT_BF16, to);
    case BOOLEAN << 8 | 8: return from_dlpack(t, SOFTDOT_BOOL, to);
    default: PyErr_SetString(PyExc_TypeError, "an array has a dtype that softdot does not take");
    }
    return false;
}

static bool from_buffer(PyObject *object, softdot_dtype dtype, bool writable, borrowed *to) {
    /* Asking for no format lets types through that the protocol cannot name, such as bfloat16. */
    Py_buffer *b = &to->buffer;
    if (PyObject_GetBuffer(object, b, PyBUF_STRIDES | (writable ? PyBUF_WRITABLE : 0)) != 0 ||
        !start_view(to, dtype, b->ndim, b->itemsize))
        return false;
    to->view.data = b->buf;
    for (int d = 0; d < b->ndim; d++) {
        if (b->strides[d] % b->itemsize != 0) {
            PyErr_Format(
                PyExc_ValueError,
                "an array has a stride of %zd bytes, which is no multiple of its items' %zd",
                b->strides[d], b->itemsize);
            return false;
        }
        to->view.shape[d] = b->shape[d];
        to->view.strides[d] = b->strides[d] / b->itemsize;
    }
    return true;
}

static bool from_shape(PyObject *shape, softdot_dtype dtype, int slot, borrowed *to) {
    if (!start_view(to, dtype, PyTuple_Size(shape), item_bytes_of(dtype)))
        return false;
    for (int d = 0; d < to->view.rank; d++) {
        to->view.shape[d] = PyLong_AsLongLong(PyTuple_GetItem(shape, d));
        if (PyErr_Occurred())
            return false;
    }
    make_row_major(&to->view);
    to->view.data = (void *)((uintptr_t)(slot + 1) << 50); // NOLINT(performance-no-int-to-ptr)
    return true;
}

bool check_storage(const softdot_tensor *view, int64_t bytes, int64_t offset) {
    const int64_t items = bytes / item_bytes_of(view->dtype);
    int64_t last = offset;
    for (int d = 0; d < view->rank; d++) {
        if (view->shape[d] == 0)
            return true;
        last += (view->shape[d] - 1) * view->strides[d];
    }
    if (last >= items)
        PyErr_Format(
            PyExc_ValueError,
            "an array needs %lld items of its storage, which was freed or has shrunk to %lld",
            (long long)last + 1, (long long)items);
    return last < items;
}

bool borrow(PyObject *exported, bool writable, int slot, borrowed *to) {
    PyObject *source;
    int code;
    long long bytes = -1, offset = 0;
    if (!PyArg_ParseTuple(exported, "Oi|LL", &source, &code, &bytes, &offset))
        return false;
    const softdot_dtype dtype = (softdot_dtype)code;
    /* A capsule is only looked into. It stays its owner's, and frees the tensor when it goes. */
    if (PyCapsule_CheckExact(source))
        return from_dlpack(PyCapsule_GetPointer(source, "dltensor"), dtype, to) &&
               (bytes < 0 || check_storage(&to->view, bytes, offset));
    if (slot >= 0 && PyTuple_Check(source))
        return from_shape(source, dtype, slot, to);
    return from_buffer(source, dtype, writable, to);
}

void give_back(borrowed *array) {
    if (array->buffer.obj)
        PyBuffer_Release(&array->buffer);
}
