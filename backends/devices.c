#include "backends/devices.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/failure.h"

extern const sd_backend sd_cpu_backend;
#ifdef SD_HAVE_CUDA
extern const sd_backend sd_cuda_backend;
#define CUDA_BACKEND (&sd_cuda_backend)
#else
#define CUDA_BACKEND NULL
#endif

/* The host comes first. A backend that this build lacks is NULL. */
static const struct {
    const char *name;
    const sd_backend *backend;
} table[] = {
    {"cpu", &sd_cpu_backend},
    {"cuda", CUDA_BACKEND},
};
enum { BACKENDS = sizeof table / sizeof table[0] };

static int device_count(const sd_backend *backend) {
    char why[1];
    return backend ? backend->count(why, sizeof why) : 0;
}

bool sd_place_at(int position, sd_place *place) {
    for (int b = 0; b < BACKENDS && position >= 0; b++) {
        const int count = device_count(table[b].backend);
        if (position < count) {
            *place = (sd_place){table[b].backend, position};
            return true;
        }
        position -= count;
    }
    return false;
}

static char names[BACKENDS][SD_MAX_DEVICES][16];

static void write_names(void) {
    for (int b = 1; b < BACKENDS; b++)
        for (int i = 0; i < SD_MAX_DEVICES; i++)
            snprintf(names[b][i], sizeof names[b][i], "%s:%d", table[b].name, i);
}

const char *sd_place_name(sd_place place) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, write_names);
    for (int b = 1; b < BACKENDS; b++)
        if (table[b].backend == place.backend)
            return names[b][place.index];
    return table[0].name;
}

sd_place sd_place_of(const sd_selection *selection, const void *pointer) {
    for (int b = 1; b < BACKENDS && !selection->host_only; b++) {
        const int index = table[b].backend ? table[b].backend->locate(pointer) : -1;
        if (index >= 0)
            return (sd_place){table[b].backend, index};
    }
    return (sd_place){table[0].backend, 0};
}

sd_device *sd_device_at(const sd_selection *selection, sd_place place) {
    for (int i = 0; i < selection->count; i++) {
        sd_device *device = selection->device[i];
        if (device->backend == place.backend && device->index == place.index)
            return device;
    }
    return NULL;
}

/* The index in "name" or "name:index", or -1 if `text` is neither. */
static int parse_index(const char *text, const char *name) {
    const size_t length = strlen(name);
    if (strncmp(text, name, length) != 0)
        return -1;
    if (text[length] == '\0')
        return 0;
    if (text[length] != ':')
        return -1;
    const char *digits = text + length + 1;
    const size_t count = strspn(digits, "0123456789");
    return count >= 1 && count <= 6 && digits[count] == '\0' ? (int)strtol(digits, NULL, 10) : -1;
}

static softdot_status find_place(const char *name, const char *source, sd_place *place) {
    for (int b = 0; b < BACKENDS; b++) {
        const int index = parse_index(name, table[b].name);
        if (index < 0)
            continue;
        if (!table[b].backend)
            return sd_fail(SOFTDOT_ERROR_UNAVAILABLE,
                           "%s is \"%s\", but this build of softdot has no %s backend", source,
                           name, table[b].name);
        char why[256];
        const int count = table[b].backend->count(why, sizeof why);
        if (count == 0)
            return sd_fail(SOFTDOT_ERROR_UNAVAILABLE, "%s is \"%s\", but %s", source, name, why);
        if (index >= count)
            return sd_fail(SOFTDOT_ERROR_UNAVAILABLE,
                           "%s is \"%s\", but this machine's last %s device is %d", source, name,
                           table[b].name, count - 1);
        *place = (sd_place){table[b].backend, index};
        return SOFTDOT_OK;
    }
    return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                   "%s is \"%.64s\", but must be \"auto\", \"cpu\", \"cuda\" or \"cuda:N\"", source,
                   name);
}

static softdot_status add(sd_selection *selection, sd_place place, const sd_caps *caps) {
    SD_TRY(place.backend->open(place.index, caps, &selection->device[selection->count]));
    selection->count++;
    return SOFTDOT_OK;
}

softdot_status sd_select_devices(const char *name, const char *source, const sd_caps *caps,
                                 sd_selection *selection) {
    *selection = (sd_selection){0};
    sd_place place;
    if (strcmp(name, "auto") != 0) {
        SD_TRY(find_place(name, source, &place));
        SD_TRY(add(selection, place, caps));
        selection->home = selection->device[0];
        selection->host_only = place.backend == table[0].backend;
        return SOFTDOT_OK;
    }
    for (int position = 0; sd_place_at(position, &place); position++) {
        /* A GPU that is too old must not keep a program from the other devices. */
        const softdot_status status = add(selection, place, caps);
        if (status != SOFTDOT_OK && status != SOFTDOT_ERROR_UNAVAILABLE) {
            sd_deselect(selection);
            return status;
        }
    }
    selection->home = selection->device[selection->count > 1];
    return SOFTDOT_OK;
}

void sd_deselect(sd_selection *selection) {
    for (int i = 0; i < selection->count; i++)
        selection->device[i]->backend->close(selection->device[i]);
    selection->count = 0;
}
