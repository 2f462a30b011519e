/* A ball bounces over hills, and a network pushes it. The score is how far right it is after three
 * seconds. The push is too weak to fly on, so the network must aim for slopes that face forward.
 *
 *     cc -O2 -shared -fPIC bouncing_ball.c -o bouncing_ball.so -lm
 */

#include <math.h>

#define MAX_NEURONS 40

enum { INPUT, HIDDEN, OUTPUT };

typedef struct {
    int id;
    int type;
    int out_nodes[MAX_NEURONS];
    float out_weights[MAX_NEURONS];
    int out_count;
} EncodedNeuron;

enum { SENSES = 6, PUSHES = 2, STEPS = 300 };

const int steps = STEPS;
const double seconds = 3, radius = 0.25;
static const double GRAVITY = 9.8, MOST_PUSH = 6, BOUNCE = 0.85, WAVE = 1.6;

double ground(double x) { return 0.6 * sin(WAVE * x); }

static double slope(double x) { return 0.6 * WAVE * cos(WAVE * x); }

/* Each neuron comes after its sources, and its id is its place, so one pass runs the network. */
static void think(const EncodedNeuron n[], int count, const double *senses, double *pushes) {
    double totals[MAX_NEURONS] = {0};
    for (int i = 0; i < count; i++) {
        double value = n[i].type == INPUT ? *senses++ : 1 / (1 + exp(-4.9 * totals[i]));
        if (n[i].type == OUTPUT) *pushes++ = 2 * value - 1;
        for (int k = 0; k < n[i].out_count; k++)
            totals[n[i].out_nodes[k]] += n[i].out_weights[k] * value;
    }
}

/* Fills a row of `path` for each step: the position, then the push. */
void play(const EncodedNeuron n[], int count, double path[STEPS][4]) {
    double x = 0, y = 2.5, vx = 0, vy = 0, dt = seconds / STEPS;
    for (int step = 0; step < STEPS; step++) {
        /* The first sense is the constant 1 that carries the biases. */
        double senses[SENSES] = {1, y / 2, vx / 5, vy / 5, ground(x), slope(x)}, push[PUSHES];
        think(n, count, senses, push);
        double force = MOST_PUSH / fmax(1, hypot(push[0], push[1]));
        vx += force * push[0] * dt;
        vy += (force * push[1] - GRAVITY) * dt;
        x += vx * dt;
        y += vy * dt;

        /* The ground is taken to be its tangent below the ball. */
        double ny = 1 / hypot(1, slope(x)), nx = -slope(x) * ny;
        double gap = (y - ground(x)) * ny - radius, approach = vx * nx + vy * ny;
        if (gap < 0 && approach < 0) {
            vx -= (1 + BOUNCE) * approach * nx;
            vy -= (1 + BOUNCE) * approach * ny;
            x -= gap * nx;
            y -= gap * ny;
        }
        path[step][0] = x, path[step][1] = y;
        path[step][2] = force * push[0], path[step][3] = force * push[1];
    }
}

float c_evalme(EncodedNeuron n[], int neuron_count) {
    double path[STEPS][4];
    play(n, neuron_count, path);
    return (float)path[STEPS - 1][0];
}
