/* Which levels this processor and its operating system offer. */
#ifndef SOFTDOT_CPU_PROCESSOR_H
#define SOFTDOT_CPU_PROCESSOR_H

#include "backends/backend.h"

/* For AMX, this asks the system to let the whole process use the tile registers. */
bool sd_can_run(sd_isa level);

/* False if the level is slower here than the one before it. */
bool sd_level_pays(sd_isa level);

#endif
