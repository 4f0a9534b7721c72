#include "cpu/scaled_dot/tables.h"

#include <pthread.h>

#include "cpu/threads.h"

sd_scale_tables sd_by_scale;

static void fill_task(const void *job, int thread, int64_t begin, int64_t end) {
    (void)job, (void)thread;
    for (int64_t scale = begin; scale < end; scale++) {
        sd_by_scale.value[scale] = sd_scale_value((uint32_t)scale);
        sd_by_scale.nvfp4[scale] = sd_decode(SOFTDOT_E4M3, (uint32_t)scale);
        sd_by_scale.e4m3_exponents[scale] =
            (uint32_t)(scale - sd_mx_format(SOFTDOT_E4M3).bias) * 0x00800080;
        for (uint32_t code = 0; code < 16; code++) {
            const uint32_t bits = sd_bits(sd_decode(SOFTDOT_E2M1, code) * sd_by_scale.value[scale]);
            sd_by_scale.e2m1[scale][0][code] = (uint8_t)(bits >> 16);
            sd_by_scale.e2m1[scale][1][code] = (uint8_t)(bits >> 24);
            sd_by_scale.e2m1_bf16[scale][code] = (uint16_t)(bits >> 16);
            const float e4m3 = code < 15 ? sd_decode(SOFTDOT_E4M3, code) : NAN;
            sd_by_scale.e4m3_bf16[scale][code] =
                (uint16_t)(sd_bits(e4m3 * sd_by_scale.value[scale]) >> 16);
        }
    }
}

/* As a task, so that the caller's flush-to-zero mode cannot lose the subnormals. */
static void fill(void) {
    sd_parallel(1, 256, fill_task, NULL);
}

void sd_fill_scale_tables(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill);
}
