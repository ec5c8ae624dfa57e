/* What the three GPU products share: which tile a work-group has, how it reads x and w, and how it stores.
 *
 * They compute what product_vector.cl does, from weights laid out as [group][tap][k][column] with rows W_ROW apart.
 * A work-group of LANES_DOWN by LANES_ACROSS work-items computes TILE_ROWS pixels by TILE_COLUMNS columns, SLICE steps
 * of the sum at a time. One work-item has ROWS neighbouring pixels, and VECTORS quads of columns LANES_ACROSS quads
 * apart. With PARTS above 1 it does only one part of the sum, and stores that as a group of its own for sum_parts.cl.
 *
 * With constant weights (W_ITEM is 0) a tile runs on from one batch item into the next, which keeps tiles full on
 * small feature maps. Otherwise each item has its own tiles.
 *
 * No load is guarded by a branch, since a GPU would wait for each before it starts the next. An address out of range
 * is moved into it, and the value replaced afterwards. X_ALIGNED and W_ALIGNED say that a quad is one aligned load.
 */

#include "arithmetic.cl"
#include "finish.cl"

#define LANES (LANES_DOWN * LANES_ACROSS)
#define TILE_ROWS (LANES_DOWN * ROWS)
#define TILE_COLUMNS (LANES_ACROSS * VECTORS * 4)
#define BLOCKS CEIL_DIV(COLUMNS, TILE_COLUMNS)
#define STEPS (KERNEL_H * KERNEL_W * DEPTH)
#define PART_STEPS (CEIL_DIV(STEPS, SLICE) / PARTS * SLICE)
#define RAGGED (STEPS % SLICE != 0)
#define ITEM_ROWS (W_ITEM ? CEIL_DIV(PIXELS, TILE_ROWS) * TILE_ROWS : PIXELS)

#define PRODUCT_ARGUMENTS \
    global const BITS(X) *restrict x, global const BITS(W) *restrict w, global const float4 *restrict bias, \
    global const R_TYPE *restrict residual, global Y_TYPE *restrict y, int items
#define EACH_SLICE(first, tile) \
    _Pragma("nounroll") for (uint first = tile.step; first < tile.step + PART_STEPS; first += SLICE)
#define STEPS_AFTER(first, tile) (tile.step + PART_STEPS - SLICE - first)
/* After the last slice, that one is fetched again. */
#define NEXT_SLICE(first, tile) MIN(first + SLICE, tile.step + PART_STEPS - SLICE)

typedef struct { uint group, part, row, column, step, w; } Tile;
typedef struct { int start, top, left; } Corner;
typedef struct { BITS4(X) bits; uint inside; } Fetched;

INLINE Tile own_tile(void)
{
    const uint id = get_group_id(0);
    Tile tile;
    tile.column = id % BLOCKS * TILE_COLUMNS;
    tile.part = id / BLOCKS % PARTS;
    tile.group = id / (BLOCKS * PARTS) % GROUPS;
    tile.row = id / (BLOCKS * PARTS * GROUPS) * TILE_ROWS;
    tile.step = tile.part * PART_STEPS;
    tile.w = W_OFFSET + tile.row / ITEM_ROWS * W_ITEM + tile.group * W_GROUP;
    return tile;
}

/* Of the window of one of the tile's rows. Rows past the end repeat the last, and are never stored. */
INLINE Corner corner_of(Tile tile, uint row, int items)
{
    const uint item = MIN((tile.row + row) / ITEM_ROWS, items - 1u);
    const uint pixel = MIN((tile.row + row) % ITEM_ROWS, PIXELS - 1u);
    Corner corner;
    corner.top = pixel / OUT_W * STRIDE_H - PAD_H;
    corner.left = pixel % OUT_W * STRIDE_W - PAD_W;
    corner.start = X_OFFSET + item * X_ITEM + tile.group * X_GROUP + (corner.top * IN_W + corner.left) * X_PIXEL;
    return corner;
}

/* Where x has step `first + s` of a window, or -1 outside the image. `first` is the same for all work-items. */
INLINE int locate(Corner corner, uint first, uint s)
{
    const uint tap = KERNEL_H * KERNEL_W == 1 ? 0 : DEPTH % SLICE ? (first + s) / DEPTH : first / DEPTH;
    const int down = tap / KERNEL_W * DILATION_H, across = tap % KERNEL_W * DILATION_W;
    const bool inside = (!RAGGED | first + s < STEPS) &
                        (!PADDED | ((uint)(corner.top + down) < IN_H & (uint)(corner.left + across) < IN_W));
    const int at = corner.start + s + ((down * IN_W + across) * X_PIXEL + first - tap * DEPTH);
    return inside ? at : -1;
}

/* Four steps of one window. */
INLINE Fetched fetch_x(global const BITS(X) *x, Corner corner, uint first, uint s)
{
    Fetched fetched;
    BITS(X) bits[4];
    fetched.inside = 0;
    UNROLL for (int i = 0; i < (X_ALIGNED ? 1 : 4); i++) {
        const int at = locate(corner, first, s + i);
        const bool inside = !(RAGGED || PADDED) || at >= 0;
        fetched.inside |= (uint)inside << i;
        if (X_ALIGNED)
            fetched.bits = *(global const BITS4(X) *)(x + (uint)(inside ? at : 0));
        else
            bits[i] = x[(uint)(inside ? at : 0)];
    }
    if (!X_ALIGNED)
        fetched.bits = (BITS4(X))(bits[0], bits[1], bits[2], bits[3]);
    return fetched;
}

INLINE unit4 units_of(Fetched fetched)
{
    const unit4 quad = UNITS(X, fetched.bits);
    const uint inside = fetched.inside;
    if (X_ALIGNED)
        return inside ? quad : (unit4)(PADDING);
    return (unit4)(inside & 1 ? quad.s0 : PADDING, inside & 2 ? quad.s1 : PADDING, inside & 4 ? quad.s2 : PADDING,
                   inside & 8 ? quad.s3 : PADDING);
}

/* Four columns of one step. Past the last of the W_STEPS rows, either x or that row is zero. */
INLINE BITS4(W) fetch_w(global const BITS(W) *w, Tile tile, uint step, uint column)
{
    const uint row = tile.w + (RAGGED ? MIN(step, W_STEPS - 1u) : step) * W_ROW, last = COLUMNS - 1;
    column += tile.column;
    if (W_ALIGNED)
        return *(global const BITS4(W) *)(w + (row + (COLUMNS % TILE_COLUMNS ? MIN(column, last / 4 * 4) : column)));
    return (BITS4(W))(w[row + MIN(column, last)], w[row + MIN(column + 1, last)], w[row + MIN(column + 2, last)],
                      w[row + MIN(column + 3, last)]);
}

INLINE void store_row(const total4 *totals, Tile tile, uint row, uint across, global const float4 *bias,
                      global const R_TYPE *residual, global Y_TYPE *y, int items)
{
    const uint item = row / ITEM_ROWS, pixel = row % ITEM_ROWS;
    EACH_VECTOR(v) {
        const uint column = tile.column + (v * LANES_ACROSS + across) * 4;
        if (item < items && pixel < PIXELS && (COLUMNS % TILE_COLUMNS == 0 || column < COLUMNS))
            finish(convert_float4(totals[v]), item, tile.part * GROUPS + tile.group, pixel, column, bias, residual, y);
    }
}

/* With a long activation, Intel's compiler would not unroll a loop over the rows, and would keep the sums in memory. */
INLINE void store(const Sums *sums, Tile tile, uint down, uint across, global const float4 *bias,
                  global const R_TYPE *residual, global Y_TYPE *y, int items)
{
#define STORE_ROW(r) \
    if (r < ROWS) \
        store_row(sums->total[(r) % ROWS], tile, tile.row + down * ROWS + r, across, bias, residual, y, items);
#define STORE_FOUR(r) STORE_ROW(r) STORE_ROW(r + 1) STORE_ROW(r + 2) STORE_ROW(r + 3)
    STORE_FOUR(0) STORE_FOUR(4) STORE_FOUR(8) STORE_FOUR(12)
}
