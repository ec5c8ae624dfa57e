/* A depthwise convolution for CPU devices, with the 1 x 1 convolution before it (EXPANDS), after it (PROJECTS) or both.
 *
 * The INNER channels between them are several times as many as x's DEPTH or y's COLUMNS, and never leave the core's
 * cache. One work-item makes STRIP lines of the output, a line at a time: it expands the input lines that are new into a
 * ring of KERNEL_H padded lines, filters those into `filtered`, and projects that. All data is dense and channels-last.
 *
 * Both products work on register tiles of so many ROWS of pixels by VECTORS vecs, with weights packed as one panel for
 * each block of columns. As in product_vector.cl, a last tile or vec is moved back to end at the edge.
 * `w` holds the expanding panels, the depthwise weights as [down][across][channel], and the projecting panels.
 *
 * A map with too few lines to share is cut into SLICES of INNER channels instead, each with its own SLICE_WEIGHTS. Those
 * cannot be projected here.
 */

#define PITCH ((OUT_W - 1) * STRIDE_W + KERNEL_W > PAD_W + IN_W ? (OUT_W - 1) * STRIDE_W + KERNEL_W : PAD_W + IN_W)
#define LINE (PITCH * INNER)
#define STRIPS CEIL_DIV(OUT_H, STRIP)
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)
#define LOOP _Pragma("nounroll") for

/* Sums `depth` values of `rows` pixels into `sum`, which starts at the biases that head the panel. */
#define MULTIPLY(sum, rows, vectors, from, depth, panel) \
    vec sum[rows][vectors]; \
    EACH(r, rows) EACH(v, vectors) sum[r][v] = LOAD(panel + v * WIDTH); \
    LOOP (size_t k = 0; k < depth; k++) { \
        vec weight[vectors]; \
        EACH(v, vectors) weight[v] = LOAD(panel + ((k + 1) * vectors + v) * WIDTH); \
        EACH(r, rows) EACH(v, vectors) sum[r][v] += from[r * depth + k] * weight[v]; \
    }

INLINE void clear(local float *to, int floats)
{
    LOOP (int i = 0; i < floats; i += WIDTH)
        STORE(ZERO, to + i);
}

INLINE void expand(global const float *x, global const float *w, local float *line)
{
#if EXPANDS
    LOOP (int block = 0; block < CEIL_DIV(INNER, E_VECTORS * WIDTH); block++) {
        global const float *panel = w + block * ((DEPTH + 1) * E_VECTORS * WIDTH);
        LOOP (int tile = 0; tile < CEIL_DIV(IN_W, E_ROWS); tile++) {
            const int pixel = MIN(tile * E_ROWS, IN_W - E_ROWS);
            global const float *from = x + pixel * DEPTH;
            MULTIPLY(sum, E_ROWS, E_VECTORS, from, DEPTH, panel)
            EACH(v, E_VECTORS) {
                local float *to = line + pixel * INNER + MIN((block * E_VECTORS + v) * WIDTH, INNER - WIDTH);
                EACH(r, E_ROWS) STORE(activated(sum[r][v], E_ACTIVATION, E_ALPHA, E_BETA), to + r * INNER);
            }
        }
    }
#else
    LOOP (int i = 0; i < IN_W * INNER; i += WIDTH)
        STORE(LOAD(x + i), line + i);
#endif
}

#if PROJECTS
#define FILTERED local
#else
#define FILTERED global
#endif

/* `top` is the place in the ring of the window's first line. */
INLINE void filter(local const float *ring, int top, global const float *w, FILTERED float *to)
{
    LOOP (int span = 0; span < CEIL_DIV(OUT_W, SPAN); span++) {
        const int pixel = MIN(span * SPAN, OUT_W - SPAN);
        LOOP (int channel = 0; channel < INNER; channel += WIDTH) {
            vec sum[SPAN];
            EACH(s, SPAN) sum[s] = LOAD(w + channel);
            EACH(i, KERNEL_H) {
                local const float *from = ring + (top + i) % KERNEL_H * LINE + pixel * STRIDE_W * INNER + channel;
                vec weight[KERNEL_W];
                EACH(j, KERNEL_W) weight[j] = LOAD(w + (1 + i * KERNEL_W + j) * INNER + channel);
                EACH(place, (SPAN - 1) * STRIDE_W + KERNEL_W) {
                    const vec value = LOAD(from + place * INNER);
                    EACH(j, KERNEL_W) {
                        if (place >= j && (place - j) % STRIDE_W == 0 && (place - j) / STRIDE_W < SPAN)
                            sum[(place - j) / STRIDE_W] += value * weight[j];
                    }
                }
            }
            EACH(s, SPAN) STORE(activate(sum[s]), to + (pixel + s) * (SLICES * INNER) + channel);
        }
    }
}

#if PROJECTS
INLINE void project(local const float *filtered, global const float *w, global const float *residual, global float *y)
{
    LOOP (int block = 0; block < CEIL_DIV(COLUMNS, P_VECTORS * WIDTH); block++) {
        global const float *panel = w + block * ((INNER + 1) * P_VECTORS * WIDTH);
        LOOP (int tile = 0; tile < CEIL_DIV(OUT_W, P_ROWS); tile++) {
            const int pixel = MIN(tile * P_ROWS, OUT_W - P_ROWS);
            local const float *from = filtered + pixel * INNER;
            MULTIPLY(sum, P_ROWS, P_VECTORS, from, INNER, panel)
            EACH(v, P_VECTORS) EACH(r, P_ROWS) {
                const int at = (pixel + r) * COLUMNS + MIN((block * P_VECTORS + v) * WIDTH, COLUMNS - WIDTH);
                const vec value = RESIDUAL ? sum[r][v] + LOAD(residual + at) : sum[r][v];
                STORE(activated(value, P_ACTIVATION, P_ALPHA, P_BETA), y + at);
            }
        }
    }
}
#endif

BODY void bottleneck_item(uint id, global const float *restrict x, global const float *restrict w,
                          global const float *restrict residual, global float *restrict y, int items,
                          local vec *ring_vecs, local vec *filtered_vecs)
{
    local float *ring = (local float *)ring_vecs, *filtered = (local float *)filtered_vecs;
    const int first = id % STRIPS * STRIP, slice = id / STRIPS % SLICES, item = id / (STRIPS * SLICES);
    if (item >= items)
        return;
    x += X_OFFSET + item * X_ITEM;
    w += slice * SLICE_WEIGHTS;
    y += Y_OFFSET + item * Y_ITEM + slice * INNER;
    residual += RESIDUAL ? R_OFFSET + item * R_ITEM : 0;
    LOOP (int i = 0; i < KERNEL_H; i++) {
        clear(ring + i * LINE, PAD_W * INNER);
        clear(ring + i * LINE + (PAD_W + IN_W) * INNER, (PITCH - PAD_W - IN_W) * INNER);
    }

    /* Lines are counted from the top of the padding. */
    int next = first * STRIDE_H;
    LOOP (int row = first; row < MIN(first + STRIP, OUT_H); row++) {
        LOOP (next = MAX(next, row * STRIDE_H); next < row * STRIDE_H + KERNEL_H; next++) {
            local float *line = ring + next % KERNEL_H * LINE + PAD_W * INNER;
            if ((uint)(next - PAD_H) < IN_H)
                expand(x + (next - PAD_H) * (IN_W * DEPTH), w, line);
            else
                clear(line, IN_W * INNER);
        }
        const int at = row * (OUT_W * COLUMNS);
#if PROJECTS
        filter(ring, row * STRIDE_H, w + FILTER_START, filtered);
        project(filtered, w + PROJECT_START, RESIDUAL ? residual + at : residual, y + at);
#else
        filter(ring, row * STRIDE_H, w + FILTER_START, y + at);
#endif
    }
}

kernel void bottleneck(global const float *restrict x, global const float *restrict w,
                       global const float *restrict residual, global float *restrict y, int items)
{
    local vec ring_vecs[KERNEL_H * LINE / WIDTH], filtered_vecs[PROJECTS ? OUT_W * INNER / WIDTH : 1];
    bottleneck_item(get_global_id(0), x, w, residual, y, items, OWN(ring_vecs), OWN(filtered_vecs));
}
