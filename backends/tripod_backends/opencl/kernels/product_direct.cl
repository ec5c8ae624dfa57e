/* Convolution and matrix product in registers alone; tiles.cl has the layout.
 *
 * It is for GPUs whose local memory is ordinary memory, such as Mali. With one row it is also the matrix-vector
 * product of every GPU, where no weight is used twice. Work-items share nothing but the cache.
 */

#include "tiles.cl"

kernel __attribute__((reqd_work_group_size(LANES, 1, 1))) void product_direct(PRODUCT_ARGUMENTS)
{
    const Tile tile = own_tile();
    const uint down = get_local_id(0) / LANES_ACROSS, across = get_local_id(0) % LANES_ACROSS;
    Corner corners[ROWS];
    EACH_ROW(r)
        corners[r] = corner_of(tile, down * ROWS + r, items);

    Sums sums;
    clear(&sums);
    EACH_SLICE(first, tile) {
        UNROLL for (int quad = 0; quad < SLICE; quad += 4) {
            unit4 values[ROWS];
            EACH_ROW(r)
                values[r] = units_of(fetch_x(x, corners[r], first, quad));
            UNROLL for (int s = 0; s < 4; s++) {
                unit4 weights[VECTORS];
                EACH_VECTOR(v) {
                    const BITS4(W) bits = fetch_w(w, tile, first + quad + s, (v * LANES_ACROSS + across) * 4);
                    weights[v] = UNITS(W, bits);
                }
                EACH_ROW(r)
                    accumulate(&sums, r, component(values[r], s), weights);
            }
        }
        settle(&sums, STEPS_AFTER(first, tile));
    }
    store(&sums, tile, down, across, bias, residual, y, items);
}
