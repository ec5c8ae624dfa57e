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
#if !SUB_GROUPS
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH_LOAD(i)
            shared[down][i * LANES_ACROSS + across] = own[i];
        barrier(CLK_LOCAL_MEM_FENCE);
#endif
        UNROLL for (int s = 0; s < SLICE; s++) {
            unit4 weights[VECTORS];
            EACH_VECTOR(v) {
                const BITS4(W) bits = fetch_w(w, tile, first + s, (v * LANES_ACROSS + across) * 4);
                weights[v] = UNITS(W, bits);
            }
            EACH_ROW(r) {
                const int quad = r * X_QUADS + s / 4;
#if SUB_GROUPS
                const unit value = sub_group_broadcast(component(own[quad / LANES_ACROSS], s % 4), quad % LANES_ACROSS);
#else
                const unit value = component(shared[down][quad], s % 4);
#endif
                accumulate(&sums, r, value, weights);
            }
        }
        settle(&sums, STEPS_AFTER(first, tile));
    }
    store(&sums, tile, down, across, bias, residual, y, items);
}
