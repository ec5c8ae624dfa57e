/* Convolution and matrix product for Intel's GPUs; tiles.cl has the layout.
 *
 * The LANES_ACROSS work-items that share ROWS pixels are one sub-group, which is one hardware thread. Between them they
 * load a slice of x, a quad each, and multiply straight from each other's registers. Each loads its own columns of w.
 * There is no local memory and no barrier, except without SUB_GROUPS, where those stand in so that any driver can
 * check this kernel.
 */

#include "tiles.cl"

#define X_QUADS (SLICE / 4)
#define X_LOADS (ROWS * X_QUADS / LANES_ACROSS)
#define EACH_LOAD(i) UNROLL for (uint i = 0; i < X_LOADS; i++)

#if SUB_GROUPS
#pragma OPENCL EXTENSION cl_intel_subgroups : enable
typedef const unit4 *Quads;
#define FROM_QUAD(quads, at, i) sub_group_broadcast(component(quads[(at) / LANES_ACROSS], i), (at) % LANES_ACROSS)
#else
typedef local const unit4 *Quads;
#define FROM_QUAD(quads, at, i) component(quads[at], i)
#endif

INLINE void multiply_step(Sums *sums, Quads quads, global const BITS(W) *w, Tile tile, uint first, int s, uint across)
{
    unit4 weights[VECTORS];
    EACH_VECTOR(v) {
        const BITS4(W) bits = fetch_w(w, tile, first + s, (v * LANES_ACROSS + across) * 4);
        weights[v] = UNITS(W, bits);
    }
    EACH_ROW(r)
        accumulate(sums, r, FROM_QUAD(quads, r * X_QUADS + s / 4, s % 4), weights);
}

#if SUB_GROUPS
__attribute__((intel_reqd_sub_group_size(LANES_ACROSS)))
#endif
kernel __attribute__((reqd_work_group_size(LANES, 1, 1))) void product_shuffled(PRODUCT_ARGUMENTS)
{
#if SUB_GROUPS
    const uint down = get_sub_group_id(), across = get_sub_group_local_id();
#else
    local unit4 shared[LANES_DOWN][X_LOADS * LANES_ACROSS];
    const uint down = get_local_id(0) / LANES_ACROSS, across = get_local_id(0) % LANES_ACROSS;
#endif
    const Tile tile = own_tile();
    Corner corners[X_LOADS];
    EACH_LOAD(i)
        corners[i] = corner_of(tile, down * ROWS + (i * LANES_ACROSS + across) / X_QUADS, items);

    Sums sums;
    clear(&sums);
    EACH_SLICE(first, tile) {
        unit4 own[X_LOADS];
        EACH_LOAD(i)
            own[i] = units_of(fetch_x(x, corners[i], first, across % X_QUADS * 4));
#if SUB_GROUPS
        const Quads quads = own;
#else
        const Quads quads = shared[down];
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH_LOAD(i)
            shared[down][i * LANES_ACROSS + across] = own[i];
        barrier(CLK_LOCAL_MEM_FENCE);
#endif
        /* Intel's compiler would not unroll a loop this long, and would then keep the quads in memory. */
#define STEP(s) multiply_step(&sums, quads, w, tile, first, s, across);
#define FOUR_STEPS(s) if (s < SLICE) { STEP(s) STEP(s + 1) STEP(s + 2) STEP(s + 3) }
        FOUR_STEPS(0) FOUR_STEPS(4) FOUR_STEPS(8) FOUR_STEPS(12)
        settle(&sums, STEPS_AFTER(first, tile));
    }
    store(&sums, tile, down, across, bias, residual, y, items);
}
