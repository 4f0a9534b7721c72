/* Finds out what a CUDA context offers, by asking the driver and the code that it loaded. */
#ifndef SOFTDOT_CUDA_SURVEY_H
#define SOFTDOT_CUDA_SURVEY_H

#include <cuda_runtime_api.h>
#include <pthread.h>

#include "backends/backend.h"
#include "cuda/plan.h"

#define SD_SURVEYED_CONTEXTS 16 /* that are remembered at a time */

/* The contexts of one device that calls have run in. */
typedef struct sd_survey {
    pthread_mutex_t lock;
    sd_gpu whole; /* what the device's properties and the caps allow */
    unsigned surveyed;
    struct {
        unsigned long long context;
        sd_gpu gpu;
    } known[SD_SURVEYED_CONTEXTS];
} sd_survey;

/* Starts no context. */
void sd_open_survey(sd_survey *survey, const struct cudaDeviceProp *device, const sd_caps *caps);
void sd_close_survey(sd_survey *survey);

/* Describes the current context, whose number is `context`. */
cudaError_t sd_survey_context(sd_survey *survey, unsigned long long context, sd_gpu *gpu);

#endif
