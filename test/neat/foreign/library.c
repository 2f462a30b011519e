/* Scores a network by its two outputs on fixed inputs. A first bias of 11 or 12 is fatal. */

#include <assert.h>
#include <math.h>
#include <signal.h>
#include <unistd.h>

#define MAX 10

typedef struct {
    int id, type, out_nodes[MAX];
    float out_weights[MAX];
    int out_count;
} EncodedNeuron;

float c_evalme(EncodedNeuron n[], int count) {
    assert(count < MAX);
    if (n[0].out_weights[0] == 11) raise(SIGKILL);
    if (n[0].out_weights[0] == 12) sleep(1000);
    double inputs[] = {1, 0.25, -0.5, 1}, *input = inputs, totals[MAX] = {0}, score = 0;
    for (int i = 0; i < count; i++) {
        double value = n[i].type == 0 ? *input++ : tanh(totals[n[i].id]);
        if (n[i].type == 2) score = 10 * score + value;
        for (int k = 0; k < n[i].out_count; k++)
            totals[n[i].out_nodes[k]] += n[i].out_weights[k] * value;
    }
    return score;
}
