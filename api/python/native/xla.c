/* The custom call that runs inside jax.jit, written against XLA's C interface.
 *
 * Its attribute "integers" holds the operation, its options and each array's dtype, with 0 for an
 * array that is left out. "scale" is a float64. */
#include "xla.h"

#include <string.h>

#include "request.h"
#include "xla/ffi/api/c_api.h"

static XLA_FFI_Error *error_of(const XLA_FFI_CallFrame *frame, XLA_FFI_Error_Code code,
                               const char *message) {
    XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, message, code};
    return frame->api->XLA_FFI_Error_Create(&args);
}

/* XLA calls a handler once with this extension, to learn which interface it was built for. */
static bool answer_metadata(const XLA_FFI_CallFrame *frame) {
    if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata)
        return false;
    XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
    metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL,
                                                  XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return true;
}

/* The XLA type in which an array of this type comes. */
static XLA_FFI_DataType holder_of(softdot_dtype dtype) {
    switch (dtype) {
    case SOFTDOT_F32: return XLA_FFI_DataType_F32;
    case SOFTDOT_F16: return XLA_FFI_DataType_F16;
    case SOFTDOT_BF16: return XLA_FFI_DataType_BF16;
    case SOFTDOT_F64: return XLA_FFI_DataType_F64;
    case SOFTDOT_I32: return XLA_FFI_DataType_S32;
    case SOFTDOT_I64: return XLA_FFI_DataType_S64;
    case SOFTDOT_BOOL: return XLA_FFI_DataType_PRED;
    default: return XLA_FFI_DataType_U8;
    }
}

static bool read_buffer(const XLA_FFI_Buffer *buffer, softdot_dtype dtype, softdot_tensor *view) {
    const bool bytes = !sd_is_number(dtype);
    if (buffer->rank > SOFTDOT_MAX_RANK || buffer->dtype != holder_of(dtype))
        return false;
    *view = softdot_contiguous(buffer->data, bytes ? SOFTDOT_INT8 : dtype, (int)buffer->rank,
                               buffer->dims);
    view->dtype = dtype;
    return true;
}

/* Attributes arrive sorted by name. */
static bool read_frame(const XLA_FFI_CallFrame *frame, request *r) {
    const XLA_FFI_Attrs *attrs = &frame->attrs;
    if (attrs->size != 2 || attrs->types[0] != XLA_FFI_AttrType_ARRAY ||
        attrs->types[1] != XLA_FFI_AttrType_SCALAR)
        return false;
    const XLA_FFI_Array *array = attrs->attrs[0];
    const XLA_FFI_Scalar *scale = attrs->attrs[1];
    const int64_t *integers = array->data;
    if (array->dtype != XLA_FFI_DataType_S64 || scale->dtype != XLA_FFI_DataType_F64 ||
        array->size == 0 || (uint64_t)integers[0] >= OPERATIONS ||
        array->size != (size_t)arrays_of[integers[0]] + 1 + REQUEST_OPTIONS)
        return false;
    r->op = (operation)integers[0];
    r->scale = *(const double *)scale->value;
    memcpy(r->options, integers + 1, sizeof r->options);

    int64_t next = 0;
    for (int i = 0; i < arrays_of[r->op]; i++) {
        const softdot_dtype dtype = (softdot_dtype)integers[1 + REQUEST_OPTIONS + i];
        if (dtype == 0)
            continue;
        const int64_t result = next - frame->args.size;
        if (result >= frame->rets.size ||
            !read_buffer(result < 0 ? frame->args.args[next] : frame->rets.rets[result], dtype,
                         &r->arrays[i]))
            return false;
        next++;
    }
    return true;
}

static XLA_FFI_Error *run(const XLA_FFI_CallFrame *frame, int device, void *stream) {
    request r = {.device = device, .stream = stream};
    if (!read_frame(frame, &r))
        return error_of(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT,
                        "softdot: a malformed custom call");
    const char *message;
    switch (run_request(&r, &message)) {
    case SOFTDOT_OK: return NULL;
    case SOFTDOT_ERROR_OUT_OF_MEMORY:
        return error_of(frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED, message);
    case SOFTDOT_ERROR_UNAVAILABLE: return error_of(frame, XLA_FFI_Error_Code_UNAVAILABLE, message);
    case SOFTDOT_ERROR_DEVICE: return error_of(frame, XLA_FFI_Error_Code_INTERNAL, message);
    default: return error_of(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT, message);
    }
}

static XLA_FFI_Error *on_cpu(XLA_FFI_CallFrame *frame) {
    return answer_metadata(frame) ? NULL : run(frame, ON_HOST, NULL);
}

static XLA_FFI_Error *on_cuda(XLA_FFI_CallFrame *frame) {
    if (answer_metadata(frame))
        return NULL;
    XLA_FFI_Stream_Get_Args stream = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, NULL, frame->ctx, NULL};
    XLA_FFI_DeviceOrdinal_Get_Args device = {XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, NULL,
                                             frame->ctx, 0};
    XLA_FFI_Error *error = frame->api->XLA_FFI_Stream_Get(&stream);
    if (!error)
        error = frame->api->XLA_FFI_DeviceOrdinal_Get(&device);
    return error ? error : run(frame, device.device_ordinal, stream.stream);
}

static PyObject *capsule_of(XLA_FFI_Handler *handler) {
    void *address;
    memcpy(&address, &handler, sizeof address);
    return PyCapsule_New(address, NULL, NULL);
}

PyObject *xla_handlers(void) {
    return Py_BuildValue("{sNsN}", "cpu", capsule_of(on_cpu), "CUDA", capsule_of(on_cuda));
}
