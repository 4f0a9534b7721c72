#include "bench/fit/solve.h"

#include <math.h>

#define ANCHOR 2e-4 /* the squared error that it costs to change one constant by a factor of e */
#define DOUBT 0.015 /* estimates this close count as nearly equal */
#define REGRET 1.0  /* the squared error that it costs to choose a plan e times too slow */

double fit_error(const sd_dot_costs *costs, const sd_gpu *gpu, const timing *timings, int count) {
    double sum = 0;
    for (const timing *t = timings; t < timings + count; t++)
        sum += pow(log(sd_dot_time(costs, gpu, &t->p, &t->plan) / t->microseconds), 2);
    return sqrt(sum / count);
}

/* Of one product's plans: their squared errors, and how much slower than the fastest of them the
 * choice can be expected to be. Each is chosen with odds that fall steeply with its estimate. */
static double misfit_of_product(const sd_dot_costs *costs, const sd_gpu *gpu, const timing *plans,
                                int count) {
    double fastest = INFINITY, squares = 0, all_odds = 0, chosen = 0;
    for (const timing *t = plans; t < plans + count; t++) {
        const double error = log(sd_dot_time(costs, gpu, &t->p, &t->plan) / t->microseconds),
                     own = log(t->microseconds / plans->microseconds);
        const double odds = exp(fmax(fmin(-(own + error) / DOUBT, 600), -600));
        fastest = fmin(fastest, own);
        squares += error * error, all_odds += odds, chosen += odds * own;
    }
    return squares + REGRET * count * (chosen / all_odds - fastest);
}

static double misfit(const sd_dot_costs *costs, const sd_gpu *gpu, const timing *timings,
                     int count) {
    double sum = 0;
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && timings[end].product == timings[first].product)
            end++;
        sum += misfit_of_product(costs, gpu, timings + first, end - first);
    }
    return sum / count;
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
    double moved[CONSTANTS] = {0}, squared = misfit(costs, gpu, timings, count);
    for (int halvings = 0; halvings < 7;) {
        bool gained = false;
        for (int i = 0; i < 2 * CONSTANTS; i++) {
            const double step = ldexp(i % 2 ? -0.2 : 0.2, -halvings), before = *constants[i / 2];
            *constants[i / 2] *= exp(step);
            const double trial = misfit(costs, gpu, timings, count);
            if (trial + ANCHOR * step * (2 * moved[i / 2] + step) < squared - 1e-7) {
                squared = trial, moved[i / 2] += step, gained = true;
            } else {
                *constants[i / 2] = before;
            }
        }
        halvings += !gained;
    }
}
