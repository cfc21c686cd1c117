/* Convolution, then max-pooling over POOL x POOL windows (1: none), then ReLU if RELU.
 *
 * Images are [HEIGHT][WIDTH][CHANNELS] and filters [FILTERS][CHANNELS][ROWS][COLUMNS]. Outputs have
 * their filters last, or first if PLANAR. The forward pass notes which pixel won each window, and
 * the backward pass visits only those winners whose gradient is not zero.
 */
#include "layer.h"

enum {
  PADDED_HEIGHT = HEIGHT + 2 * PAD_Y,
  PADDED_WIDTH = WIDTH + 2 * PAD_X,
  PADDED_PIXELS = PADDED_HEIGHT * PADDED_WIDTH,
  WINDOWS_ACROSS = (PADDED_WIDTH - COLUMNS + 1) / POOL,
  WINDOWS_DOWN = (PADDED_HEIGHT - ROWS + 1) / POOL,
  WINDOWS = WINDOWS_DOWN * WINDOWS_ACROSS,
  INPUTS = HEIGHT * WIDTH * CHANNELS,
  OUTPUTS = WINDOWS * FILTERS,
  WINDOW_STEP = PLANAR ? 1 : FILTERS,
  FILTER_STEP = PLANAR ? WINDOWS : 1,
  LINE = PADDED_WIDTH * CHANNELS,
  RUN = COLUMNS * CHANNELS, /* one row of a filter covers this many adjacent inputs */
  TAPS = ROWS * RUN,
  NO_WINNER = -1,

  /* Forward, lanes are filters, and a tile is a stretch of one row of the convolution. */
  GROUPS = CEIL(FILTERS, LANES),
  /* If the filters fill at most half the lanes, the other half does the next row meanwhile. */
  PAIRED = POOL == 2 && 2 * FILTERS <= LANES,
  ACROSS = WINDOWS_ACROSS * POOL,
  STRETCH = EVEN_PART(ACROSS, MAX(REGISTERS - COLUMNS - 1, 4)),

  /* For the filters' gradient, lanes are adjacent inputs, and a tile is ROWS by a part of a run. */
  PART_VECTORS = EVEN_PART(CEIL(RUN, LANES), MAX(SUMS / ROWS, 1)),
  PART = PART_VECTORS * LANES,
  WHOLE_RUN = ROUND_UP(RUN, PART),

  /* For the image's gradient, a pixel fills whole vectors: stores that partly overlap would stall. */
  DEPTH = CEIL(CHANNELS, LANES),
};

#define EACH_TAP FOR(channel, CHANNELS) FOR(row, ROWS) FOR(column, COLUMNS)

static void pad(const float *image, float *padded) {
  FOR(y, HEIGHT)
    memcpy(padded + (y + PAD_Y) * LINE + PAD_X * CHANNELS, image + y * WIDTH * CHANNELS,
           sizeof(float[WIDTH][CHANNELS]));
}

typedef struct {
  Floats bias, taps[ROWS + PAIRED][CHANNELS][COLUMNS];
} Group;

/* Each input is loaded once, and serves every column of the filters. */
INLINE void convolve(const float *corner, const Group *group, long count, Floats *to) {
  Floats sums[STRETCH];
  UNROLLED(x, STRETCH) sums[x] = group->bias;
  ROLLED(row, ROWS + PAIRED) ROLLED(channel, CHANNELS) {
    const float *inputs = corner + row * LINE + channel;
    UNROLLED(x, STRETCH + COLUMNS - 1) UNROLLED(column, COLUMNS)
      if (x >= column && x - column < count)
        sums[x - column] += inputs[x * CHANNELS] * group->taps[row][channel][column];
  }
  UNROLLED(x, STRETCH) if (x < count) to[x] = sums[x];
}

/* Kept out of line, so that the tiles have every register to themselves. */
__attribute__((noinline)) static void convolve_row(const float *line, const Group *group, Floats *to) {
  const long whole = ACROSS / STRETCH * STRETCH;
  for (long x = 0; x < whole; x += STRETCH) convolve(line + x * CHANNELS, group, STRETCH, to + x);
  if (whole < ACROSS) convolve(line + whole * CHANNELS, group, ACROSS - whole, to + whole);
}

/* Row `y` of the windows, for `count` filters. */
INLINE void pool(const Floats rows[POOL][ACROSS], int y, long count, float *outputs,
                 int32_t *winners) {
  FOR(x, WINDOWS_ACROSS) {
    Floats best = rows[0][x * POOL];
    Ints winner = {0};
    UNROLLED(down, POOL) UNROLLED(across, POOL) if (down || across) {
      /* As in PyTorch, the first of equals wins, and NaN beats a number. */
      const float *lanes = (const float *)&rows[PAIRED ? 0 : down][x * POOL + across];
      Floats rival = load(lanes + PAIRED * down * LANES / 2, LANES);
      Ints wins = (rival > best) | (rival != rival);
      best = choose(wins, rival, best);
      winner = (wins & (int)(down * PADDED_WIDTH + across)) | (~wins & winner);
    }
    winner += (int)(y * PADDED_WIDTH + x) * POOL;
    if (RELU) {
      Ints dead = best <= 0;
      best = choose(dead, (Floats){0}, best);
      winner |= dead & NO_WINNER;
    }
    long window = y * WINDOWS_ACROSS + x;
    store(outputs + window * FILTERS, best, count);
    if (winners) store((float *)winners + window * FILTERS, (Floats)winner, count);
  }
}

typedef struct {
  Group groups[GROUPS];
  Floats rows[POOL][ACROSS];
  float padded[PADDED_PIXELS * CHANNELS], filters_last[PLANAR ? WINDOWS : 1][FILTERS];
} Forward;

static void arrange(const Layer *layer, const float *weights, Group *groups) {
  FOR(filter, FILTERS) FOR(down, 1 + PAIRED) {
    Group *group = &groups[filter / LANES];
    const float *weight = weights + layer->weight_at + filter * TAPS;
    long lane = filter % LANES + down * LANES / 2;
    if (layer->bias_at >= 0) group->bias[lane] = weights[layer->bias_at + filter];
    EACH_TAP group->taps[row + down][channel][column][lane] = *weight++;
  }
}

INLINE void forward_image(Forward *work, const float *image, float *outputs, int32_t *winners) {
  if (PAD_Y || PAD_X) pad(image, work->padded), image = work->padded;
  FOR(g, GROUPS) FOR(y, WINDOWS_DOWN) {
    FOR(down, POOL - PAIRED)
      convolve_row(image + (y * POOL + down) * LINE, &work->groups[g], work->rows[down]);
    float *to = (PLANAR ? *work->filters_last : outputs) + g * LANES;
    long count = GROUPS == 1 ? FILTERS : FILTERS - g * LANES;
    if (winners) pool(work->rows, y, count, to, winners + g * LANES);
    else pool(work->rows, y, count, to, NULL);
  }
  if (PLANAR) FOR(filter, FILTERS) FOR(window, WINDOWS) *outputs++ = work->filters_last[window][filter];
}

void convolution_forward(const Layer *layer, const Stack *client, const Pass *pass) {
  Forward *work = pass->work;
  arrange(layer, client->weights, work->groups);
  FOR(n, pass->batch)
    forward_image(work, pass->inputs + n * INPUTS, pass->outputs + n * OUTPUTS,
                  pass->winners ? pass->winners + n * OUTPUTS : NULL);
}

typedef struct {
  int32_t pixel;
  float gradient;
} Visit;

INLINE long list_visits(const int32_t *winners, const float *gradients, Visit *visits) {
  long count = 0;
  FOR(window, WINDOWS) {
    int32_t pixel = winners[window * FILTERS], bits;
    memcpy(&bits, gradients + window * WINDOW_STEP, sizeof bits);
    visits[count].pixel = pixel;
    memcpy(&visits[count].gradient, &bits, sizeof bits);
    count += (bits & ~(pixel >> 31)) != 0; /* a branch here could not be predicted */
  }
  return count;
}

/* Lanes beyond RUN collect neighbouring inputs, and are never read. */
INLINE float add_to_filter(const Visit *visits, long count, const float *image,
                           float filter[ROWS][WHOLE_RUN]) {
  float bias = 0;
  for (long start = 0; start < RUN; start += PART) {
    Floats sums[ROWS][PART_VECTORS];
    UNROLLED(row, ROWS) UNROLLED(v, PART_VECTORS)
      sums[row][v] = load(filter[row] + start + v * LANES, LANES);
    bias = 0;
    FOR(i, count) {
      const float *patch = image + (long)visits[i].pixel * CHANNELS + start;
      bias += visits[i].gradient;
      UNROLLED(row, ROWS) UNROLLED(v, PART_VECTORS)
        sums[row][v] += visits[i].gradient * load(patch + row * LINE + v * LANES, LANES);
    }
    UNROLLED(row, ROWS) UNROLLED(v, PART_VECTORS)
      store(filter[row] + start + v * LANES, sums[row][v], LANES);
  }
  return bias;
}

INLINE void add_to_image(const Visit *visits, long count,
                         const Floats filter[restrict ROWS][COLUMNS * DEPTH],
                         Floats image[restrict][DEPTH]) {
  FOR(i, count) {
    Floats *patch = (Floats *)image + (long)visits[i].pixel * DEPTH;
    float gradient = visits[i].gradient;
    UNROLLED(row, ROWS) _Pragma("GCC unroll 12") FOR(v, COLUMNS * DEPTH)
      patch[row * PADDED_WIDTH * DEPTH + v] += gradient * filter[row][v];
  }
}

typedef struct {
  Floats filters[FILTERS][ROWS][COLUMNS * DEPTH], image_gradient[PADDED_PIXELS][DEPTH];
  float filter_gradients[FILTERS][ROWS][WHOLE_RUN];
  float padded[PADDED_PIXELS * CHANNELS + PART];
  float bias_gradient[FILTERS], reordered[TAPS];
  Visit visits[WINDOWS];
} Backward;

typedef struct {
  Forward forward;
  _Alignas(64) Backward backward;
} Work;

const long convolution_work = sizeof(Work);

void convolution_backward(const Layer *layer, const Stack *client, const Pass *pass) {
  Backward *work = &((Work *)pass->work)->backward;
  float *image_gradients = pass->input_gradients;
  const float *weight = client->weights + layer->weight_at;
  if (image_gradients) FOR(filter, FILTERS) EACH_TAP
    ((float *)work->filters[filter][row])[column * DEPTH * LANES + channel] = *weight++;
  memset(work->filter_gradients, 0, sizeof work->filter_gradients);
  memset(work->bias_gradient, 0, sizeof work->bias_gradient);

  FOR(n, pass->batch) {
    pad(pass->inputs + n * INPUTS, work->padded);
    if (image_gradients) memset(work->image_gradient, 0, sizeof work->image_gradient);
    FOR(filter, FILTERS) {
      long count = list_visits(pass->winners + n * OUTPUTS + filter,
                               pass->gradients + n * OUTPUTS + filter * FILTER_STEP, work->visits);
      work->bias_gradient[filter] +=
          add_to_filter(work->visits, count, work->padded, work->filter_gradients[filter]);
      if (image_gradients)
        add_to_image(work->visits, count, work->filters[filter], work->image_gradient);
    }
    if (image_gradients) FOR(y, HEIGHT) FOR(x, WIDTH)
      memcpy(image_gradients + n * INPUTS + (y * WIDTH + x) * CHANNELS,
             work->image_gradient[(y + PAD_Y) * PADDED_WIDTH + x + PAD_X], sizeof(float[CHANNELS]));
  }

  FOR(filter, FILTERS) {
    float *to = work->reordered;
    EACH_TAP *to++ = work->filter_gradients[filter][row][column * CHANNELS + channel];
    deliver_all(*client, layer->weight_at + filter * TAPS, work->reordered, TAPS);
  }
  if (layer->bias_at >= 0) deliver_all(*client, layer->bias_at, work->bias_gradient, FILTERS);
}
