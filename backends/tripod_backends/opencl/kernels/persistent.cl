/* A whole network as one launch, for PoCL, whose threads would otherwise fall asleep and be woken at every layer.
 *
 * The network's kernels come before this file, as functions that take their work-item's number. PARTS lists the calls.
 * A stage is what would have been one launch. Its row of `stages` holds its part, its number of work-items and where
 * its arguments are: a buffer as one of the four places and an offset, and an int8 as it is.
 *
 * Each work-group is one thread. The threads form `teams`, which each have scratch memory of their own and take one
 * image at a time. A team of one thread never waits. In a larger team, each member has a share of every stage, the
 * same part of the image each time, so that its data stays in its cache. A member that has finished its share takes
 * from the others', and a thread whose team has no image left helps the other teams.
 *
 * A thread only ever waits for work that another thread is doing, so no order of the work-groups can deadlock. If that
 * takes long, the other thread has lost its processor. The waiting thread then leaves, and the other carries on.
 *
 * `counters` starts as zeros. After its first line, each image has `members` + 1 rows of COUNTERS: how many work-items
 * of each stage are finished, and how many have been taken from each share.
 */

#define PLACES 4
#define LINE_INTS 16
#define PIECES_OF_A_SHARE 16
/* In turns of a waiting loop, which take some tens of nanoseconds. */
#define PATIENCE_AT_HOME 200000
#define PATIENCE_ABROAD 5000

#ifdef __x86_64__
#define RELAX() __builtin_ia32_pause()
#else
#define RELAX()
#endif

#define BUFFER(at) ((global void *)(places[stage[at]] + stage[at + 1]))
#define VALUE(at) vload8(0, stage + at)
#define PART(number, function, arguments) \
    static __attribute__((noinline)) void part_##number(global char *const *places, global const int *restrict stage, \
                                                        uint first, uint end) \
    { \
        _Pragma("nounroll") for (uint id = first; id < end; id++) \
            function arguments; \
    }
PARTS
#undef PART
#define PART(number, function, arguments) case number: part_##number(places, stage, first, end); break;

/* Returns false if the thread gave up waiting. */
static bool run_image(global char *const *places, global const int *stages, int stage_count, global int *counters,
                      int member, int members, int patience)
{
    for (int s = 0; s < stage_count; s++) {
        global const int *stage = stages + s * STAGE_INTS;
        const int count = stage[1];
        if (__atomic_load_n(counters + s, __ATOMIC_ACQUIRE) == count)
            continue;
        const int piece = (count + members * PIECES_OF_A_SHARE - 1) / (members * PIECES_OF_A_SHARE);
        int finished = 0;
        for (int turn = 0; turn < members; turn++) {
            const int share = (member + turn) % members;
            const int start = (long)count * share / members, stop = (long)count * (share + 1) / members;
            global int *taken = counters + (1 + share) * COUNTERS + s;
            for (int first; (first = start + __atomic_fetch_add(taken, piece, __ATOMIC_RELAXED)) < stop;) {
                const int end = first + piece < stop ? first + piece : stop;
                switch (stage[0]) { PARTS }
                finished += end - first;
            }
        }
        __atomic_fetch_add(counters + s, finished, __ATOMIC_SEQ_CST);
        for (int turn = 0; __atomic_load_n(counters + s, __ATOMIC_SEQ_CST) < count; turn++) {
            if (turn == patience)
                return false;
            RELAX();
        }
    }
    return true;
}

kernel void network(global char *constants, global char *scratch, global char *input, global char *output,
                    global const int *stages, global int *counters, int stage_count, int input_bytes, int images,
                    int teams, int members)
{
    const int thread = __atomic_fetch_add(counters, 1, __ATOMIC_RELAXED);
    for (int turn = 0; thread < THREADS && turn < teams; turn++) {
        const int team = (thread + turn) % teams, patience = turn ? PATIENCE_ABROAD : PATIENCE_AT_HOME;
        for (int image = team; image < images; image += teams) {
            global char *const places[PLACES] = {constants, scratch + (size_t)team * SCRATCH_BYTES,
                                                 input + (size_t)image * input_bytes,
                                                 output + (size_t)image * OUTPUT_BYTES};
            global int *own = counters + LINE_INTS + image * (members + 1) * COUNTERS;
            if (!run_image(places, stages, stage_count, own, thread / teams, members, patience))
                break;
        }
    }
}
