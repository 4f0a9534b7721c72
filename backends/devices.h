/* Which backends exist, which devices a name stands for, and whose memory a pointer is in. */
#ifndef SOFTDOT_BACKENDS_DEVICES_H
#define SOFTDOT_BACKENDS_DEVICES_H

#include "backends/backend.h"

/* A device of the machine, whether or not it is open. */
typedef struct sd_place {
    const sd_backend *backend;
    int index;
} sd_place;

/* The open devices of a context. */
typedef struct sd_selection {
    int count;
    sd_device *device[1 + SD_MAX_DEVICES];
    sd_device *home; /* serves the memory helpers */
    bool host_only;  /* no other backend is ever asked about a pointer */
} sd_selection;

/* Opens the devices that `name` stands for. `source` says in errors where the name came from. */
softdot_status sd_select_devices(const char *name, const char *source, const sd_caps *caps,
                                 sd_selection *selection);
void sd_deselect(sd_selection *selection);

/* Device `position` of the whole machine, the host first; false past the last. */
bool sd_place_at(int position, sd_place *place);
sd_place sd_place_of(const sd_selection *selection, const void *pointer);
const char *sd_place_name(sd_place place);

/* NULL if the selection does not hold that device. */
sd_device *sd_device_at(const sd_selection *selection, sd_place place);

#endif
