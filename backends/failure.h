/* The calling thread's error sentence. */
#ifndef SOFTDOT_BACKENDS_FAILURE_H
#define SOFTDOT_BACKENDS_FAILURE_H

#include "softdot.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Names the public function with which this thread's next sentences begin. */
void sd_enter(const char *function);

#ifdef __GNUC__
__attribute__((format(printf, 1, 2), cold))
#endif
void sd_explain(const char *format, ...);

/* Records a sentence and yields `status`. A macro, so that analysers see which value it has. */
#define sd_fail(status, ...) (sd_explain(__VA_ARGS__), (status))

#define SD_TRY(call)                                                                               \
    do {                                                                                           \
        const softdot_status sd_status = (call);                                                   \
        if (sd_status != SOFTDOT_OK)                                                               \
            return sd_status;                                                                      \
    } while (0)

#ifdef __cplusplus
}
#endif

#endif
