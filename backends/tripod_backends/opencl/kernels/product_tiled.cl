/* Convolution and matrix product for GPUs with local memory; tiles.cl has the layout.
 *
 * The work-group copies a slice of x and of w into local memory, and fetches the next into registers while it
 * multiplies. Neighbouring work-items load neighbouring channels of x and neighbouring columns of w.
 */

#include "tiles.cl"

#define X_QUADS (SLICE / 4)
#define W_QUADS (TILE_COLUMNS / 4)
#define X_LOADS (TILE_ROWS * X_QUADS / LANES)
#define W_LOADS (SLICE * W_QUADS / LANES)
#define EACH_LOAD(i, count) UNROLL for (uint i = 0; i < count; i++)

kernel __attribute__((reqd_work_group_size(LANES, 1, 1))) void product_tiled(PRODUCT_ARGUMENTS)
{
    /* The spare quad spreads a column over the memory banks. */
    local unit4 x_tile[SLICE][TILE_ROWS / 4 + 1], w_tile[SLICE][W_QUADS];

    const Tile tile = own_tile();
    const uint lane = get_local_id(0), down = lane / LANES_ACROSS, across = lane % LANES_ACROSS;
    const uint x_step = lane % X_QUADS * 4, x_row = lane / X_QUADS, w_step = lane / W_QUADS, w_quad = lane % W_QUADS;

    Corner corners[X_LOADS];
    Fetched next_x[X_LOADS];
    BITS4(W) next_w[W_LOADS];
    EACH_LOAD(i, X_LOADS) {
        corners[i] = corner_of(tile, x_row + i * (LANES / X_QUADS), items);
        next_x[i] = fetch_x(x, corners[i], tile.step, x_step);
    }
    EACH_LOAD(i, W_LOADS)
        next_w[i] = fetch_w(w, tile, tile.step + w_step + i * (LANES / W_QUADS), w_quad * 4);

    Sums sums;
    clear(&sums);
    EACH_SLICE(first, tile) {
        EACH_LOAD(i, X_LOADS) {
            const unit4 quad = units_of(next_x[i]);
            UNROLL for (int s = 0; s < 4; s++)
                ((local unit *)x_tile[x_step + s])[x_row + i * (LANES / X_QUADS)] = component(quad, s);
        }
        EACH_LOAD(i, W_LOADS)
            w_tile[w_step + i * (LANES / W_QUADS)][w_quad] = UNITS(W, next_w[i]);

        const uint next = NEXT_SLICE(first, tile);
        EACH_LOAD(i, X_LOADS)
            next_x[i] = fetch_x(x, corners[i], next, x_step);
        EACH_LOAD(i, W_LOADS)
            next_w[i] = fetch_w(w, tile, next + w_step + i * (LANES / W_QUADS), w_quad * 4);
        barrier(CLK_LOCAL_MEM_FENCE);

        UNROLL for (int s = 0; s < SLICE; s++) {
            unit4 weights[VECTORS];
            EACH_VECTOR(v)
                weights[v] = w_tile[s][v * LANES_ACROSS + across];
            UNROLL for (int quad = 0; quad < ROWS / 4; quad++) {
                const unit4 values = x_tile[s][down * (ROWS / 4) + quad];
                UNROLL for (int r = 0; r < 4; r++)
                    accumulate(&sums, quad * 4 + r, component(values, r), weights);
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        settle(&sums, STEPS_AFTER(first, tile));
    }
    store(&sums, tile, down, across, bias, residual, y, items);
}
