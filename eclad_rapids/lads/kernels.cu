// The per-pixel steps. `real` and `label` are defined before this text.
//
// A thread writes only what is its own, so there are no atomics and a rerun gives the same bits.
// `layout` has a row for each layer: its height, its width, and where its cells start when all
// layers' cells are put in one row. Tables of taps are (layer, pixel, tap).

typedef long long whole;

#define EACH(i, n) \
    for (whole i = (whole)blockIdx.x * blockDim.x + threadIdx.x; i < (n); \
         i += (whole)gridDim.x * blockDim.x)
#define GROUP 8  // concepts whose scores are in registers at once
#define WARP 32

// The shifts within reach that keep the cell (y, x) inside its layer, and a shift's place in an
// (image, shifts * y, shifts * x) array.
#define EACH_SHIFT(dy, dx) \
    for (int dy = y < ry ? -y : -ry; dy <= ry && y + dy < height; dy++) \
        for (int dx = x < rx ? -x : -rx; dx <= rx && x + dx < width; dx++)
#define TILED(dy, dx) \
    ((((image * (2 * ry + 1) + dy + ry) * height + y) * (2 * rx + 1) + dx + rx) * width + x)

// A thread for each pixel. `scores` is (concept, cell), with cells by layer, image, y and x.
extern "C" __global__ void assign(
    whole n, const real* scores, const int* layout, const int* rows, const real* wy,
    const int* columns, const real* wx, label* labels, whole height, whole width, whole n_layers,
    whole taps_y, whole taps_x, whole n_concepts, whole n_cells)
{
    EACH(i, n) {
        const int x = i % width, y = i / width % height;
        const whole image = i / (width * height), n_images = n / (width * height);
        real best = 0;
        int winner = 0;
        for (int first = 0; first < n_concepts; first += GROUP) {
            real total[GROUP] = {0};
            for (int layer = 0; layer < n_layers; layer++) {
                const int at_y = (layer * height + y) * taps_y, at_x = (layer * width + x) * taps_x;
                const int h = layout[3 * layer], w = layout[3 * layer + 1];
                const real* own = scores + n_images * layout[3 * layer + 2] + image * h * w;
                for (int a = at_y; a < at_y + taps_y; a++) {
                    const int row = rows[a] * w;
                    for (int b = at_x; b < at_x + taps_x; b++) {
                        const real weight = wy[a] * wx[b];
                        const real* cell = own + first * n_cells + row + columns[b];
                        #pragma unroll
                        for (int k = 0; k < GROUP; k++)
                            if (first + k < n_concepts) total[k] += weight * cell[k * n_cells];
                    }
                }
            }
            #pragma unroll
            for (int k = 0; k < GROUP; k++)
                if (first + k == 0 || (first + k < n_concepts && total[k] > best)) {
                    best = total[k];
                    winner = first + k;
                }
        }
        labels[i] = winner;
    }
}

// One layer's Uy' m Ux, added to (image, concept, cell) zeros, with a thread for each cell.
// A row of `spans` is the first pixel that reads a cell, and the one past the last.
extern "C" __global__ void shares(
    whole n, const label* labels, const real* uy, const int* spans_y, const real* ux,
    const int* spans_x, real* out, whole height, whole width, whole layer_height,
    whole layer_width, whole n_concepts)
{
    const whole n_cells = layer_height * layer_width;
    EACH(i, n) {
        const whole image = i / n_cells, cell = i % n_cells;
        const int row = cell / layer_width, column = cell % layer_width;
        real* own = out + image * n_concepts * n_cells + cell;
        double total = 0;
        int current = 0;
        for (int y = spans_y[2 * row]; y < spans_y[2 * row + 1]; y++)
            for (int x = spans_x[2 * column]; x < spans_x[2 * column + 1]; x++) {
                const int found = labels[(image * height + y) * width + x];
                if (found != current) {
                    own[current * n_cells] += total;
                    total = 0;
                    current = found;
                }
                total += uy[y * layer_height + row] * ux[x * layer_width + column];
            }
        own[current * n_cells] += total;
    }
}

// Sums of (image, class, y, x) maps down each column, added to (image, concept, class, x) zeros.
extern "C" __global__ void column_sums(
    whole n, const label* labels, const real* maps, real* out, whole height, whole width,
    whole n_classes, whole n_concepts)
{
    EACH(i, n) {
        const whole x = i % width, k = i / width % n_classes, image = i / (width * n_classes);
        for (whole y = 0; y < height; y++) {
            const whole found = labels[(image * height + y) * width + x];
            out[((image * n_concepts + found) * n_classes + k) * width + x] +=
                maps[((image * n_classes + k) * height + y) * width + x];
        }
    }
}

// The pixels in each column, added to (image, concept, x) zeros.
extern "C" __global__ void column_counts(
    whole n, const label* labels, int* out, whole height, whole width, whole n_concepts)
{
    EACH(i, n) {
        const whole x = i % width, image = i / width;
        for (whole y = 0; y < height; y++)
            out[(image * n_concepts + labels[(image * height + y) * width + x]) * width + x] += 1;
    }
}

// g . a for every shift of a within reach, into (image, shifts * y, shifts * x) zeros. A warp takes
// a cell, and its threads take turns along the channels, so that they read neighbouring addresses.
extern "C" __global__ void shifted_products(
    whole n, const real* activation, const real* gradient, real* out, whole height, whole width,
    whole channels, whole ry, whole rx)
{
    EACH(i, n) {
        const whole cell = i / WARP, image = cell / (width * height);
        const int lane = i % WARP, x = cell % width, y = cell / width % height;
        const real* g = gradient + cell * channels;
        EACH_SHIFT(dy, dx) {
            const real* a = activation + (cell + dy * width + dx) * channels;
            real total = 0;
            for (int c = lane; c < channels; c += WARP) total += g[c] * a[c];
            for (int step = WARP / 2; step > 0; step /= 2)
                total += __shfl_down_sync(0xffffffff, total, step);
            if (lane == 0) out[TILED(dy, dx)] = total;
        }
    }
}

// The shifts of a, added up by weights that are tiled in the same way. A warp takes a cell.
extern "C" __global__ void weighted_shifts(
    whole n, const real* activation, const real* weights, real* out, whole height, whole width,
    whole channels, whole ry, whole rx)
{
    EACH(i, n) {
        const whole cell = i / WARP, image = cell / (width * height);
        const int lane = i % WARP, x = cell % width, y = cell / width % height;
        for (int c = lane; c < channels; c += WARP) {
            real total = 0;
            EACH_SHIFT(dy, dx) {
                const real weight = weights[TILED(dy, dx)];
                // Most cells lie outside a concept's mask, and need not be read.
                if (weight != 0)
                    total += weight * activation[(cell + dy * width + dx) * channels + c];
            }
            out[cell * channels + c] = total;
        }
    }
}
