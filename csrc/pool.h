// The threads behind a team, of which there are fewer while other programs want the cores.
#pragma once

#include "team.h"

// GOMP_parallel, which every OpenMP runtime exports.
using ParallelRegion = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
using Stage = void (*)(const void* program, int index, Team&);

// Runs stage(program, 0, team) ... stage(program, count - 1, team) in order. Callers take turns.
// The helpers are the library's own threads, or with `borrowed` those of that OpenMP runtime.
void run_stages(Stage stage, const void* program, int count, int threads, ParallelRegion borrowed);

// How many of these threads have a core to themselves, as far as is known.
int usable_threads(int threads);
