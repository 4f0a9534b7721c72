#ifndef SOFTDOT_API_CONTEXT_H
#define SOFTDOT_API_CONTEXT_H

#include "backends/devices.h"

struct softdot_context {
    sd_selection devices;
    bool verbose;
};

#endif
