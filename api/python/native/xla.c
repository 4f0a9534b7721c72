/* The custom call that runs inside jax.jit, written against XLA's C interface.
 *
 * Its attribute "binding" holds the bytes of a binding that lists only the arrays that are present,
 * and "options" their values as float64. */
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

static softdot_dtype dtype_of(XLA_FFI_DataType type) {
    switch (type) {
    case XLA_FFI_DataType_F32: return SOFTDOT_F32;
    case XLA_FFI_DataType_F16: return SOFTDOT_F16;
    case XLA_FFI_DataType_BF16: return SOFTDOT_BF16;
    case XLA_FFI_DataType_F64: return SOFTDOT_F64;
    case XLA_FFI_DataType_S32: return SOFTDOT_I32;
    case XLA_FFI_DataType_S64: return SOFTDOT_I64;
    case XLA_FFI_DataType_PRED: return SOFTDOT_BOOL;
    case XLA_FFI_DataType_U8: return SOFTDOT_INT8;
    default: return SOFTDOT_NONE;
    }
}

/* Attributes arrive sorted by name. */
static bool read_frame(const XLA_FFI_CallFrame *frame, softdot_tensor *views, request *r) {
    const XLA_FFI_Attrs *attrs = &frame->attrs;
    if (attrs->size != 2 || attrs->types[0] != XLA_FFI_AttrType_ARRAY ||
        attrs->types[1] != XLA_FFI_AttrType_ARRAY)
        return false;
    const XLA_FFI_Array *bytes = attrs->attrs[0], *options = attrs->attrs[1];
    const binding *b = binding_in(bytes->data, bytes->size);
    if (!b || options->dtype != XLA_FFI_DataType_F64 || options->size != b->options ||
        frame->args.size != b->inputs || frame->rets.size != b->arrays - b->inputs)
        return false;
    r->call = b->call;
    for (int i = 0; i < b->options; i++)
        if (b->option[i] != OPTION_COUNT)
            r->option[b->option[i]] = ((const double *)options->data)[i];
    for (int i = 0; i < b->arrays; i++) {
        const XLA_FFI_Buffer *buffer =
            i < b->inputs ? frame->args.args[i] : frame->rets.rets[i - b->inputs];
        if (buffer->rank > SOFTDOT_MAX_RANK)
            return false;
        views[i] = softdot_contiguous(buffer->data, dtype_of(buffer->dtype), (int)buffer->rank,
                                      buffer->dims);
        r->array[b->array[i]] = &views[i];
    }
    return true;
}

/* Device memory from XLA's allocator, which reuses it in the order of the call's stream. */
typedef struct scratch {
    const XLA_FFI_CallFrame *frame;
    XLA_FFI_DeviceMemory_Allocate_Args loan;
    XLA_FFI_Error *refusal;
} scratch;

static void *allocate_scratch(void *allocator, size_t bytes) {
    scratch *s = allocator;
    s->loan =
        (XLA_FFI_DeviceMemory_Allocate_Args){XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE,
                                             .ctx = s->frame->ctx, .size = bytes, .alignment = 1};
    s->refusal = s->frame->api->XLA_FFI_DeviceMemory_Allocate(&s->loan);
    return s->refusal ? NULL : s->loan.data;
}

/* Returns XLA's error if it had no memory to give, or does not take it back. */
static XLA_FFI_Error *free_scratch(const scratch *s) {
    if (s->refusal || !s->loan.data)
        return s->refusal;
    XLA_FFI_DeviceMemory_Free_Args args = {XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE,
                                           .ctx = s->frame->ctx, .size = s->loan.size,
                                           .data = s->loan.data};
    return s->frame->api->XLA_FFI_DeviceMemory_Free(&args);
}

static XLA_FFI_Error *run(const XLA_FFI_CallFrame *frame, int device, void *stream) {
    scratch s = {.frame = frame};
    request r = {.device = device,
                 .exec = {sizeof r.exec, stream,
                          .allocate = device == ON_HOST ? NULL : allocate_scratch,
                          .allocator = &s}};
    softdot_tensor views[MOST_ARGUMENTS];
    if (!read_frame(frame, views, &r))
        return error_of(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT,
                        "softdot: a malformed custom call");
    const char *message;
    const softdot_status status = run_request(&r, &message);
    XLA_FFI_Error *error = free_scratch(&s);
    if (error)
        return error;
    switch (status) {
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
