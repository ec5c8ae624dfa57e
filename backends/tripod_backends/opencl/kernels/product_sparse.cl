/* Convolution for CPU devices that skips the zeros a ReLU leaves: over a third of the arithmetic in a trained ResNet.
 *
 * The sum over taps and channels is cut into chunks of CHUNK steps, whose weights fit a core's first cache.
 * `list_nonzero` makes a list for each chunk and each tile of ROWS output pixels, as [chunk][tile] and LIST floats apart.
 * A list holds its length, then an entry for every step at which some pixel of the tile reads anything but zero: the ROWS
 * values, and where the weights that they multiply start in the chunk. The length and the start are ints. Entries of
 * zeros follow, for the inner loop's last turn. ROWS is 2 or 4.
 *
 * In `product_sparse` one work-item computes BLOCK columns of a band of BAND tiles, a chunk at a time. A block's weights
 * are one panel of PANEL floats. x and y are dense and channels-last. DEPTH and CHUNK are multiples of 4, and COLUMNS of
 * WIDTH.
 */

#define ENTRY (ROWS + 1)
#define AT_ONCE (8 / ROWS) /* Entries in one turn of the inner loop. */
#define PIXELS (OUT_H * OUT_W)
#define TILES CEIL_DIV(PIXELS, ROWS)
#define STEPS (KERNEL_H * KERNEL_W * DEPTH)
#define CHUNKS CEIL_DIV(STEPS, CHUNK)

/* Close pixels are zero together more often, so tiles are squares where those fit, and otherwise runs. */
#define SQUARES (ROWS == 4 && OUT_H % 2 == 0 && OUT_W % 2 == 0)
#define FIRST_PIXEL(tile) (SQUARES ? (tile) * 2 + (tile) * 2 / OUT_W * OUT_W : (tile) * ROWS)
#define NEXT_PIXEL(r) (SQUARES ? (r) / 2 * OUT_W + (r) % 2 : (r))

#define EACH_ROW(r) UNROLL for (int r = 0; r < ROWS; r++)

#ifndef ACTIVATION

#if ROWS == 4
#define LANE_OF_EACH(a, lane) (float4)(a[0].lane, a[1].lane, a[2].lane, a[3].lane)
#else
#define LANE_OF_EACH(a, lane) (float2)(a[0].lane, a[1].lane)
#endif

/* Writes the entry whatever it holds, and keeps it if `needed` is all ones: a branch here would be a coin toss. */
INLINE global float *append(global float *end, JOIN(float, ROWS) values, int start, int needed)
{
    STORE_SOME(ROWS, values, end);
    *(global int *)(end + ROWS) = start;
    return end + (needed & ENTRY);
}

BODY void list_nonzero_item(uint id, global const float *restrict x, global const float *restrict zeros,
                            global float *restrict y, int items)
{
    const uint tile = id % TILES, item = id / TILES;
    if (item >= items)
        return;
    x += X_OFFSET + item * X_ITEM;
    y += Y_OFFSET + item * Y_ITEM + tile * LIST;

    global float *end = y + 1;
    _Pragma("nounroll") for (int tap = 0; tap < KERNEL_H * KERNEL_W; tap++) {
        global const float *from[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) {
            const uint pixel = FIRST_PIXEL(tile) + NEXT_PIXEL(r);
            const int down = pixel / OUT_W * STRIDE_H + tap / KERNEL_W * DILATION_H - PAD_H;
            const int across = pixel % OUT_W * STRIDE_W + tap % KERNEL_W * DILATION_W - PAD_W;
            const bool inside = pixel < PIXELS & (uint)down < IN_H & (uint)across < IN_W;
            from[r] = inside ? x + (down * IN_W + across) * DEPTH : zeros;
        }
        _Pragma("nounroll") for (int k = 0; k < DEPTH; k += 4) {
            float4 read[ROWS];
            int4 needed = 0;
            EACH_ROW(r) {
                read[r] = LOAD_SOME(4, from[r] + k);
                needed |= read[r] != 0.0f;
            }
            const uint step = tap * DEPTH + k, start = step % CHUNK * BLOCK;
            end = append(end, LANE_OF_EACH(read, s0), start, needed.s0);
            end = append(end, LANE_OF_EACH(read, s1), start + BLOCK, needed.s1);
            end = append(end, LANE_OF_EACH(read, s2), start + 2 * BLOCK, needed.s2);
            end = append(end, LANE_OF_EACH(read, s3), start + 3 * BLOCK, needed.s3);
            if ((step + 4) % CHUNK == 0 || step + 4 == STEPS) {
                *(global int *)y = end - (y + 1);
                UNROLL for (int i = 1; i < AT_ONCE; i++)
                    end = append(end, 0.0f, 0, -1);
                y += TILES * LIST;
                end = y + 1;
            }
        }
    }
}

kernel void list_nonzero(global const float *restrict x, global const float *restrict zeros, global float *restrict y,
                         int items)
{
    list_nonzero_item(get_global_id(0), x, zeros, y, items);
}

#else

#define VECTORS (BLOCK / WIDTH)
#define BLOCKS CEIL_DIV(COLUMNS, BLOCK)
#define LAST_VECTORS (COLUMNS / WIDTH - (BLOCKS - 1) * VECTORS)
#define BANDS CEIL_DIV(TILES, BAND)
#define SHARE (CEIL_DIV(CHUNK * BLOCK, 16 * BAND) * 16)
#define AHEAD (CEIL_DIV(SHARE * 2 * AT_ONCE, 16 * CHUNK) * 16)

/* `vectors` is known only after inlining, and loops are unrolled before that. */
#define EACH_VECTOR(v) UNROLL for (int v = 0; v < VECTORS; v++) if (v < vectors)

/* One list. Sums start at the bias, wait in `kept` between chunks, and end in y. */
INLINE void multiply(int vectors, int rows, int chunk, global const float *list, global const float *w,
                     global const float *ahead, global const float *bias, local vec *kept, global const float *residual,
                     global float *y)
{
    vec sum[ROWS][VECTORS];
    if (chunk == 0) {
        EACH_ROW(r) EACH_VECTOR(v) sum[r][v] = LOAD(bias + v * WIDTH);
    } else {
        EACH_ROW(r) EACH_VECTOR(v) sum[r][v] = kept[r * VECTORS + v];
    }
    if (chunk == CHUNKS - 1) {
        EACH_ROW(r) EACH_VECTOR(v) {
            FETCH_SOON(y + NEXT_PIXEL(r) * COLUMNS + v * WIDTH);
            if (RESIDUAL)
                FETCH_SOON(residual + NEXT_PIXEL(r) * COLUMNS + v * WIDTH);
        }
    }

    global const float *entry = list + 1, *end = entry + *(global const int *)list, *fetched = ahead + SHARE;
    _Pragma("nounroll") while (entry < end) {
        FETCH_SOON(entry + LIST);
        UNROLL for (int i = 0; i < AHEAD; i += 16)
            FETCH_SOON(ahead + i);
        ahead = MIN(ahead + AHEAD, fetched);
        UNROLL for (int i = 0; i < AT_ONCE; i++, entry += ENTRY) {
            global const float *row = w + *(global const uint *)(entry + ROWS);
            vec weight[VECTORS];
            EACH_VECTOR(v) weight[v] = LOAD(row + v * WIDTH);
            EACH_ROW(r) EACH_VECTOR(v) sum[r][v] += entry[r] * weight[v];
        }
    }
    _Pragma("nounroll") for (; PREFETCH && ahead < fetched; ahead += 16)
        FETCH_SOON(ahead);

    if (chunk < CHUNKS - 1) {
        EACH_ROW(r) EACH_VECTOR(v) kept[r * VECTORS + v] = sum[r][v];
        return;
    }
    EACH_ROW(r) EACH_VECTOR(v) {
        const int at = NEXT_PIXEL(r) * COLUMNS + v * WIDTH;
        if (r < rows)
            STORE(activate(RESIDUAL ? sum[r][v] + LOAD(residual + at) : sum[r][v]), y + at);
    }
}

BODY void product_sparse_item(uint id, global const float *restrict x, global const float *restrict w,
                              global const float *restrict bias, global const float *restrict residual,
                              global float *restrict y, int items, local vec (*kept)[ROWS * VECTORS])
{
#if WEIGHTS_OUTSIDE
    const uint first = id % BANDS * BAND, item = id / BANDS % items, block = id / BANDS / items;
#else
    const uint block = id % BLOCKS, first = id / BLOCKS % BANDS * BAND, item = id / (BLOCKS * BANDS);
#endif
    if (id >= items * (BLOCKS * BANDS))
        return;
    x += X_OFFSET + item * X_ITEM;
    w += block * PANEL;
    bias += block * BLOCK;
    residual += RESIDUAL ? R_OFFSET + item * R_ITEM + block * BLOCK : 0;
    y += Y_OFFSET + item * Y_ITEM + block * BLOCK;
    _Pragma("nounroll") for (int chunk = 0; chunk < CHUNKS; chunk++, w += CHUNK * BLOCK, x += TILES * LIST) {
        _Pragma("nounroll") for (uint tile = first; tile < MIN(first + BAND, TILES); tile++) {
            const int corner = FIRST_PIXEL(tile) * COLUMNS, rows = PIXELS % ROWS ? PIXELS - tile * ROWS : ROWS;
            global const float *own_residual = RESIDUAL ? residual + corner : residual;
            /* While a band works on one chunk, each of its tiles fetches a share of the next. */
            global const float *ahead = w + CHUNK * BLOCK + (tile - first) * SHARE;
            local vec *own = kept[CHUNKS > 1 ? tile - first : 0];
            if (LAST_VECTORS == VECTORS || block < BLOCKS - 1)
                multiply(VECTORS, rows, chunk, x + tile * LIST, w, ahead, bias, own, own_residual, y + corner);
            else
                multiply(LAST_VECTORS, rows, chunk, x + tile * LIST, w, ahead, bias, own, own_residual, y + corner);
        }
    }
}

kernel void product_sparse(global const float *restrict x, global const float *restrict w,
                           global const float *restrict bias, global const float *restrict residual,
                           global float *restrict y, int items)
{
    local vec kept[CHUNKS > 1 ? BAND : 1][ROWS * VECTORS];
    product_sparse_item(get_global_id(0), x, w, bias, residual, y, items, OWN(kept));
}

#endif
