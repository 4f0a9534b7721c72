#include "bench/fit/solve.h"

#include <math.h>

#define ANCHOR 2e-4 /* the squared error that it costs to change one constant by a factor of e */

double fit_error(const sd_dot_costs *costs, const sd_gpu *gpu, const timing *timings, int count) {
    double sum = 0;
    for (const timing *t = timings; t < timings + count; t++)
        sum += pow(log(sd_dot_time(costs, gpu, &t->p, &t->plan) / t->microseconds), 2);
    return sqrt(sum / count);
}

/* Tries each constant a step up and down, and halves the step once none gains. Every constant is
 * positive, so steps are factors. */
void fit_costs(sd_dot_costs *costs, const sd_gpu *gpu, const timing *timings, int count) {
    double *const constants[] = {
#define COST(name, value, meaning) &costs->name,
#include "cuda/scaled_dot/costs.def"
#undef COST
    };
    enum { CONSTANTS = sizeof constants / sizeof *constants };
    double moved[CONSTANTS] = {0}, squared = pow(fit_error(costs, gpu, timings, count), 2);
    for (int halvings = 0; halvings < 7;) {
        bool gained = false;
        for (int i = 0; i < 2 * CONSTANTS; i++) {
            const double step = ldexp(i % 2 ? -0.2 : 0.2, -halvings), before = *constants[i / 2];
            *constants[i / 2] *= exp(step);
            const double trial = pow(fit_error(costs, gpu, timings, count), 2);
            if (trial + ANCHOR * step * (2 * moved[i / 2] + step) < squared - 1e-7) {
                squared = trial, moved[i / 2] += step, gained = true;
            } else {
                *constants[i / 2] = before;
            }
        }
        halvings += !gained;
    }
}
