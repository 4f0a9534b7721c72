/* The memory helpers. */
#include "api/check.h"
#include "api/context.h"

softdot_status softdot_alloc(const softdot_context *ctx, size_t bytes, void **memory) {
    sd_enter(__func__);
    SD_TRY(sd_check_pointer(memory, "memory"));
    *memory = NULL;
    SD_TRY(sd_check_pointer(ctx, "ctx"));
    if (bytes > (size_t)SD_MAX_SIZE)
        return sd_fail(SOFTDOT_ERROR_OUT_OF_MEMORY, "bytes is %zu, but the limit is 2^48", bytes);
    sd_device *device = ctx->devices.home;
    return bytes ? device->backend->alloc(device, bytes, memory) : SOFTDOT_OK;
}

softdot_status softdot_free(const softdot_context *ctx, void *memory) {
    sd_enter(__func__);
    SD_TRY(sd_check_pointer(ctx, "ctx"));
    sd_device *device = ctx->devices.home;
    return memory ? device->backend->free(device, memory) : SOFTDOT_OK;
}

softdot_status softdot_copy(const softdot_context *ctx, void *to, const void *from, size_t bytes,
                            void *stream) {
    sd_enter(__func__);
    SD_TRY(sd_check_pointer(ctx, "ctx"));
    if (bytes == 0)
        return SOFTDOT_OK;
    SD_TRY(sd_check_pointer(to, "to"));
    SD_TRY(sd_check_pointer(from, "from"));
    const uintptr_t a = (uintptr_t)to, b = (uintptr_t)from;
    if ((a < b ? b - a : a - b) < bytes)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "the %zu bytes at to and at from overlap", bytes);
    sd_device *device = ctx->devices.home;
    return device->backend->copy(device, to, from, bytes, stream);
}

softdot_status softdot_synchronize(const softdot_context *ctx, void *stream) {
    sd_enter(__func__);
    SD_TRY(sd_check_pointer(ctx, "ctx"));
    sd_device *device = ctx->devices.home;
    return device->backend->synchronize(device, stream);
}
