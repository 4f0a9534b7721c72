/* Descriptions of GPUs, for testing the planner without one. */
#ifndef SOFTDOT_TESTS_CUDA_GPUS_H
#define SOFTDOT_TESTS_CUDA_GPUS_H

#include "cuda/plan.h"

static const sd_gpu h100 = {90, 132, 16, 227 << 10, SD_LIBRARY_FP8, 9, true},
                    a100 = {80, 108, 1, 163 << 10, SD_LIBRARY_FP8, 8, true},
                    l4 = {80, 58, 1, 99 << 10, SD_LIBRARY_NONE, 8, true};

#endif
