/* Turns uint8 pixels into the model's input; both are channels-last. One work-item converts SPAN pixels. */

kernel void normalise(global const uchar *restrict x, constant float *scale, constant float *bias,
                      global float *restrict y, int items)
{
    const int first = get_global_id(0) * SPAN;
    const int end = MIN(first + SPAN, items * PIXELS);

    for (int pixel = first; pixel < end; pixel++) {
        UNROLL for (int c = 0; c < CHANNELS; c++) {
            const float value = x[pixel * CHANNELS + (BGR ? CHANNELS - 1 - c : c)] * scale[c] + bias[c];
            y[pixel * CHANNELS + c] = WHOLE_NUMBERS ? clamp(rint(value), 0.0f, 255.0f) : value;
        }
    }
}
