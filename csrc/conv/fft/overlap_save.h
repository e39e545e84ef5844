// The forward pass as products of spectra, a tile at a time (overlap-save), for few channels.
//
// `plan.tile` has the lengths of the transforms. The filter is real, so one complex transform
// carries two tiles of a sample: one as its real part, and one as its imaginary part.
//
// A *plane* holds one channel of such a pair. It is stored as *columns* that are one vector wide,
// so the transforms along depth and height need no shuffles. For the width, a *band* of LANES rows
// is transposed into a line, transformed, multiplied, transformed back and returned.
// A tile of one row is *folded* into several, whose transforms are joined by twiddle factors.
//
// A *bank* is as many filters of one group as have their spectra held at once. With a single bank,
// the threads share its spectra. With several, each thread makes those of the bank that it is at.
//
// Outliers are peeled out of the planes before the transforms (levels.h), and the results are
// checked before the epilogue (check.h).
#pragma once

#include "base/ahead.h"
#include "base/parallel.h"
#include "conv/fft/check.h"
#include "conv/method.h"

namespace fourier {

class OverlapSave : public PacksNothing {
  public:
    APART OverlapSave(const Plan& plan, char* workspace)
        : plan(plan), memory{workspace}, folded(plan.tile[1] * plan.tile[2] == 1),
          depth(plan.tile[1], memory), width(folded ? fold(plan.tile[3]) : plan.tile[3], memory),
          height(plan.tile[2] * plan.tile[3] / width.length, memory),
          rows(depth.length * height.length), bands(ceil_div(rows, LANES)),
          columns(width.length / LANES), pitch(bands * LANES + 1), plane_size(columns * pitch),
          splits(banks_in_group(plan)), banks(plan.groups * splits),
          filters(ceil_div(plan.filters, splits)), planes(max(plan.channels, filters)),
          lines(plan.channels + (planes > 1)) {
        for (int axis = 1; axis < AXES; axis++) {
            step[axis] = plan.tile[axis] - plan.kernel[axis] + 1;
            tiles *= ceil_div(plan.output[axis], step[axis]);
        }
        const Index held = filters * (banks > 1 ? plan.threads() : 1);
        spectra = memory.take<Complex>(bands * width.length, plan.channels * held);
        twiddles = memory.take<Complex>(folded ? bands : 0, LANES + columns);
        roots = memory.take<Number<double>>(folded ? rows + width.length : 0);
        weights = memory.take(plan.taps(), plan.channels * held);
        profiles = memory.take<Profile>(held);
        // The check reuses the lines, and the memory after them.
        const Index for_check = ceil_div(Terms::memory_size(plan), 2 * LANES);
        thread_size = planes * plane_size + max(lines * width.length, for_check);
        threads = memory.take<Complex>(thread_size, plan.threads());
    }

    Index bytes() const { return memory.used; }

    static Index banks_in_group(const Task& task) {
        return ceil_div(task.filters, MOST_CHANNELS / task.channels);
    }

    // What threads share: each pair of tiles, with each bank.
    Index items() const { return banks * plan.output[0] * ceil_div(tiles, 2); }

    // The tables and a single bank's spectra are made on one thread, and then the items on all.
    PLANNING double seconds() const {
        constexpr double CHECKED = 1.2;  // the time with the check, as a multiple of that without
        constexpr double ROOT = 20e-9;   // a sine and a cosine
        const double cells = volume(plan.tile), vectors = bands * width.length;
        const double count = plan.channels * filters;  // of a bank's spectra
        const double passes = 0.6 * std::log2(cells) + 6 + 1.5 * folded;
        const double transform = CHECKED * vectors * passes * cost::MOVE;
        const double held = 2 * vectors * VECTOR_BYTES * (planes + count);
        double pair = (plan.channels + filters) * transform + vectors * count * cost::MOVE;
        pair += cost::streaming(held - CACHES.core / 2);
        if (plan.channels_last && plan.groups * plan.channels > 1)  // read element by element
            pair += 4 * cells * plan.channels * cost::SCALAR;
        const double results = 2.0 * volume(plan.output) / plan.output[0] / tiles;  // of a pair
        if (interleaves()) pair += 2 * results * ceil_div(filters, LANES) * cost::MOVE;
        double setup = count * (transform + plan.taps() * 2 * cost::SCALAR);
        setup *= ceil_div(banks, plan.threads());
        setup += ROOT * (folded ? 3 * rows + rows * (LANES + columns) / 5.0
                                : (depth.length + height.length + width.length) / 2.0);
        // The other cores fetch the filter's spectra from the one that made them.
        if (plan.threads() > 1 && banks == 1)
            setup += 4 * vectors * VECTOR_BYTES * count * cost::STREAM;
        const double work = items() * pair + cost::streaming_activations(plan);
        return setup + cost::shared(work, items(), plan.threads());
    }

    APART void run(const Operands& operands) const {
        depth.prepare(), height.prepare(), width.prepare();
        if (folded) prepare_twiddles();
        const Index pairs = ceil_div(tiles, 2), each = plan.output[0] * pairs;
        const int team = min(plan.threads(), items());
        const Bank first = banks == 1 ? load_bank(operands.second, 0, 0) : Bank{-1};
        Index taken = 0;
        parallel_for(team, plan.pool, [&](Index thread) {
            // A thread takes any item of a single bank, and otherwise a run of its own.
            const Range run = banks == 1 ? Range{0, each} : share(items(), team, thread);
            Index done = 0, *count = banks == 1 ? &taken : &done;
            Bank bank = first;
            for (Index at; (at = __atomic_fetch_add(count, 1, __ATOMIC_RELAXED)) < run.count;) {
                const Index number = (run.first + at) / each, item = (run.first + at) % each;
                if (bank.number != number) bank = load_bank(operands.second, number, thread);
                convolve_pair(operands.first, operands.result, bank, item / pairs,
                              item % pairs * 2, threads + thread * thread_size);
            }
        });
    }

  private:
    const Plan& plan;
    Arena memory;
    const bool folded;
    const Transform depth, width, height;
    const Index rows, bands, columns;
    const Index pitch;  // between columns; odd, so that they fall into different sets of the cache
    const Index plane_size;
    const Index splits, banks, filters;  // the banks of a group, all banks, and a bank's filters
    const Index planes, lines;
    Index step[AXES], tiles = 1;  // the outputs of a tile, and the tiles of a sample
    Index thread_size;
    Complex *spectra, *twiddles, *threads;
    Number<double>* roots;
    Real* weights;  // the filter as ``Terms`` reads it
    Profile* profiles;

    struct Bank {
        Index number, channel;  // the first channel of x that it reads
        Range filters;          // among those of all groups
        Complex* spectra;
        Real* weights;
        Profile* profiles;
    };

    // What the check needs to know of a pair of tiles, from before their transforms.
    struct Inputs {
        Level levels[MOST_CHANNELS];
        bool whole, peeled;
    };

    Plane plane_at(Complex* data) const { return {data, columns, bands * LANES, pitch}; }

    // Returns the width of a folded tile, about the square root. The length is a multiple of 256.
    static Index fold(Index length) {
        Index best = 16;
        for (Index rows = 16; rows * rows <= length; rows += 16)
            if (length % (16 * rows) == 0) best = rows;
        return length / best;
    }

    // Cell c of the row with frequency f turns by f * c. Each band gets these factors for the cells
    // of the first column, and then for the first cell of each column.
    APART void prepare_twiddles() const {
        Number<double>*coarse = roots, *fine = roots + rows;
        for (Index k = 0; k < rows; k++) coarse[k] = root(k, rows);
        for (Index k = 0; k < width.length; k++) fine[k] = root(k, plan.tile[3]);
        for (Index row = 0; row < rows; row++) {
            Complex* band = twiddles + row / LANES * (LANES + columns);
            const Index frequency = height.frequency(row);
            for (Index i = 0; i < LANES + columns; i++) {
                Index turn = frequency * (i < LANES ? i : (i - LANES) * LANES);
                auto [re, im] = times(coarse[turn / width.length], fine[turn % width.length]);
                band[i].re[row % LANES] = re, band[i].im[row % LANES] = im;
            }
        }
    }

    // Makes a bank's spectra, in the memory of one thread.
    APART Bank load_bank(const Real* w, Index number, Index thread) const {
        const Index group = number / splits, held = thread * filters * plan.channels;
        const auto [first, count] = share(plan.filters, splits, number % splits);
        const Bank bank{number,
                        group * plan.channels,
                        {group * plan.filters + first, count},
                        spectra + held * bands * width.length,
                        weights + held * plan.taps(),
                        profiles + thread * filters};
        w += bank.filters.first * plan.channels * plan.taps();
        for (Index pair = 0; pair < count * plan.channels; pair++)
            transform_filter(w, bank, pair, threads + thread * thread_size);
        return bank;
    }

    // Stores the conjugate spectrum, which correlates, divided by the transforms' gain.
    APART void transform_filter(const Real* w, const Bank& bank, Index pair, Complex* plane) const {
        Complex* spectrum = bank.spectra + pair * bands * width.length;
        std::fill_n(reinterpret_cast<Real*>(plane), 2 * LANES * plane_size, Real(0));
        const Index taps = plan.taps(), channel = pair % plan.channels;
        const Index gap = plan.channels_last ? plan.channels : 1;
        const Index start = plan.channels_last ? (pair - channel) * taps + channel : pair * taps;
        Real* reversed = bank.weights + (pair + 1) * taps;
        Index tap = 0;
        each_row(plan.kernel, [&](Index, Index d, Index h) {
            Index row = d * height.length + h, cell = 0;
            for (Index end = tap + plan.kernel[3]; tap < end; tap++) {
                Index at = start + (plan.flip ? taps - 1 - tap : tap) * gap;
                plane[cell / LANES * pitch + row].re[cell % LANES] = *--reversed = w[at];
                if (++cell == width.length) cell = 0, row++;
            }
        });
        Profile& profile = bank.profiles[pair / plan.channels];
        if (plan.checked) profile.note_taps(plan, channel, reversed, plane_at(plane));
        scramble_columns(plane);
        const Real scale = 1.0 / (rows * width.length);
        for (Index band = 0; band < bands; band++) {
            Complex* line = spectrum + band * width.length;
            scramble_band(plane, band, line);
            for (Index i = 0; i < width.length; i++) line[i].re *= scale, line[i].im *= -scale;
        }
        if (!plan.checked) return;
        const Plane lines{spectrum, bands, width.length, width.length};
        profile.responses[channel].gain = lines.level().peak / scale;
    }

    APART void convolve_pair(const Real* x, const Output& y, const Bank& bank, Index sample,
                             Index tile, Complex* own) const {
        // An odd tile at the end is paired with an empty box.
        const Box second = tile + 1 < tiles ? box_of(sample, tile + 1) : Box{};
        const Box first = box_of(sample, tile);
        Inputs inputs{};
        const Index count = bank.filters.count;
        inputs.whole = plan.checked && std::any_of(bank.profiles, bank.profiles + count, is_whole);
        for (Index channel = 0; channel < plan.channels; channel++) {
            Complex* plane = own + channel * plane_size;
            read(x, first, bank.channel + channel, plane, &Complex::re);
            read(x, second, bank.channel + channel, plane, &Complex::im);
            if (plan.checked) screen(plane_at(plane), first, second, channel, inputs);
            scramble_columns(plane);
        }
        for (Index band = 0; band < bands; band++) filter_band(bank, own, band);
        const Index wanted = ceil_div(max(first.size[3], second.size[3]), LANES);
        for (Index filter = 0; filter < count; filter++) {
            Complex* plane = own + filter * plane_size;
            // The check needs the unwanted columns too: a peak there echoes in the others.
            unscramble_columns(plane, plan.checked ? columns : min(columns, wanted));
            if (plan.checked) check(x, bank, first, second, inputs, filter, own);
            if (interleaves()) continue;
            // The parts were swapped for the way back.
            write(y, first, bank.filters.first + filter, plane, &Complex::im);
            write(y, second, bank.filters.first + filter, plane, &Complex::re);
        }
        for (Index filter = 0; filter < count && interleaves(); filter += LANES) {
            const Range some{bank.filters.first + filter, min(LANES, count - filter)};
            interleave(y, first, some, own + filter * plane_size, &Complex::im);
            interleave(y, second, some, own + filter * plane_size, &Complex::re);
        }
    }

    bool interleaves() const { return plan.channels_last && plan.groups * plan.filters > 1; }

    static bool is_whole(const Profile& profile) { return profile.whole; }

    // Measures one channel of a pair, and peels its outliers.
    void screen(const Plane& plane, const Box& first, const Box& second, Index channel,
                Inputs& inputs) const {
        Index cells = plan.source_of(first).positions();
        if (second.size[0]) cells += plan.source_of(second).positions();
        inputs.whole = inputs.whole && plane.whole();
        // More taps make a larger S, which bears a larger outlier, and make peeling dearer.
        inputs.levels[channel] = plane.peel(cells, 32 + 2 * __builtin_sqrt(plan.taps()));
        inputs.peeled |= inputs.levels[channel].peeled;
    }

    // Makes one filter's results for a pair as good as plain sums.
    APART void check(const Real* x, const Bank& bank, const Box& first, const Box& second,
                     const Inputs& inputs, Index filter, Complex* own) const {
        x += bank.channel * (plan.channels_last ? 1 : volume(plan.input) / plan.input[0]);
        const Plane plane = plane_at(own + filter * plane_size);
        const Profile& profile = bank.profiles[filter];
        const Real error = error_of(plan, inputs.levels, profile, plane.level());
        const bool whole = inputs.whole && profile.whole, exact = whole && error < Real(0.5);
        if (exact) plane.round();
        Real* memory = reinterpret_cast<Real*>(own + planes * plane_size);
        for (auto [box, part] : {std::pair(&first, &Complex::im), {&second, &Complex::re}}) {
            if (!box->size[0]) continue;
            Check results(plan, x, profile, *box, plane, part, memory);
            if (inputs.peeled) results.add_peeled(inputs.levels);
            if (!exact && error != 0) results.mend(need_for(error, whole));
        }
    }

    // Replaces one band of the channels' planes by that of the filters' planes.
    APART void filter_band(const Bank& bank, Complex* own, Index band) const {
        const Index length = width.length, channels = plan.channels, each = bands * length;
        Complex *inputs = own + planes * plane_size, *sums = inputs + (lines - 1) * length;
        for (Index channel = 0; channel < channels; channel++)
            scramble_band(own + channel * plane_size, band, inputs + channel * length);
        for (Index filter = 0; filter < bank.filters.count; filter++) {
            const Complex* factors = bank.spectra + filter * channels * each + band * length;
            for (Index i = 0; i < length; i++) {
                Complex sum = times(inputs[i], factors[i]);
                for (Index c = 1; c < channels; c++)
                    set(sum, sum + times(inputs[c * length + i], factors[c * each + i]));
                set(sums[i], {sum.im, sum.re});
            }
            unscramble_band(sums, band, own + filter * plane_size);
        }
    }

    APART void scramble_columns(Complex* plane) const {
        for (Complex* column = plane; column < plane + plane_size; column += pitch) {
            for (Index row = 0; row < rows; row += height.length) height.scramble(column + row);
            depth.scramble(column, height.length);
        }
    }

    APART void unscramble_columns(Complex* plane, Index count) const {
        for (Complex* column = plane; column < plane + count * pitch; column += pitch) {
            depth.unscramble(column, height.length);
            for (Index row = 0; row < rows; row += height.length) height.unscramble(column + row);
        }
    }

    APART void scramble_band(const Complex* plane, Index band, Complex* line) const {
        for (Index column = 0; column < columns; column++)
            transpose_block(plane + column * pitch + band * LANES, line + column * LANES);
        if (folded) twiddle(line, band);
        width.scramble(line);
    }

    APART void unscramble_band(Complex* line, Index band, Complex* plane) const {
        width.unscramble(line);
        if (folded) twiddle(line, band);
        for (Index column = 0; column < columns; column++)
            transpose_block(line + column * LANES, plane + column * pitch + band * LANES);
    }

    APART void twiddle(Complex* line, Index band) const {
        const Complex* factors = twiddles + band * (LANES + columns);
        for (Index column = 0; column < columns; column++) {
            const Complex first = get(factors[LANES + column]);
            for (Index i = 0; i < LANES; i++, line++)
                set(*line, times(*line, times(first, factors[i])));
        }
    }

    APART static void transpose_block(const Complex* from, Complex* to) {
        for (Part part : {&Complex::re, &Complex::im}) {
            Vector block[LANES];
            UNROLL for (Index i = 0; i < LANES; i++) block[i] = from[i].*part;
            transpose(block);
            UNROLL for (Index i = 0; i < LANES; i++) to[i].*part = block[i];
        }
    }

    Box box_of(Index sample, Index tile) const {
        Box box{{sample}, {1}};
        for (int axis = AXES - 1; axis > 0; axis--) {
            Index count = ceil_div(plan.output[axis], step[axis]);
            box.start[axis] = tile % count * step[axis];
            box.size[axis] = min(step[axis], plan.output[axis] - box.start[axis]);
            tile /= count;
        }
        return box;
    }

    // Calls visit(row, offset, gap, low, high) for each row of a plane. Its cells from `low` to
    // `high` lie in both the box and the array, where cell c is at offset + c * gap.
    template <class Visit>
    INLINE void each_span(const Box& box, const Index* shape, Index channels, Index channel,
                          Visit visit) const {
        const Index cells = shape[1] * shape[2] * shape[3], gap = plan.channels_last ? channels : 1;
        const Index sample = box.start[0] * cells * channels;
        const Index base = sample + (plan.channels_last ? channel : channel * cells);
        for (Index i = 0, row = 0; i < depth.length; i++)
            for (Index j = 0; j < height.length; j++, row++) {
                const Index down = folded ? 0 : j, along = folded ? j * width.length : 0;
                const Index d = box.start[1] + i, h = box.start[2] + down;
                const Index first = box.start[3] + along;
                bool inside = i < box.size[1] && down < box.size[2];
                inside = inside && d >= 0 && d < shape[1] && h >= 0 && h < shape[2];
                Index high = min({width.length, box.size[3] - along, shape[3] - first});
                Index offset = base + ((d * shape[2] + h) * shape[3] + first) * gap;
                visit(row, offset, gap, max<Index>(0, -first), inside ? high : 0);
            }
    }

    APART void read(const Real* x, Box box, Index channel, Complex* plane, Part part) const {
        if (box.size[0]) box = plan.source_of(box);
        const Index ahead = 2 * (folded ? width.length : plan.input[3]);  // two rows
        auto row = [&](Index row, Index offset, Index gap, Index low, Index high) {
            Complex* to = plane + row;
            for (Index at = 0; at < width.length; at += LANES, to += pitch) {
                Vector value{};
                if (gap == 1 && low <= at && at < high) {
                    value = load(x + offset + at, min(LANES, high - at));
                    prefetch(x + offset + at + ahead);
                } else {
                    for (Index c = max(at, low); c < min(at + LANES, high); c++)
                        value[c - at] = x[offset + c * gap];
                }
                to->*part = value;
            }
        };
        each_span(box, plan.input, plan.groups * plan.channels, channel, row);
        for (Index spare = rows; spare < bands * LANES; spare++) row(spare, 0, 1, 0, 0);
    }

    APART void write(const Output& y, const Box& box, Index filter, const Complex* plane,
                     Part part) const {
        const Index ahead = 2 * (folded ? width.length : plan.output[3]);
        const Real alpha = y.alpha_at(filter, 1)[0], bias = y.bias_at(filter, 1)[0];
        auto row = [&](Index row, Index offset, Index, Index, Index high) {
            const Complex* from = plane + row;
            for (Index at = 0; at < high; at += LANES, from += pitch) {
                y.put(offset + at, alpha * from->*part + bias, min(LANES, high - at));
                prefetch(y.data + offset + at + ahead);
            }
            if (high > 0 && follows(y.activation))
                activate(y.activation, Runs{y.data + offset, high, 1, 1});
        };
        each_span(box, plan.output, plan.groups * plan.filters, filter, row);
    }

    // Writes the planes of up to LANES filters, where y has the filters of a position together.
    APART void interleave(const Output& y, const Box& box, Range some, const Complex* planes,
                          Part part) const {
        auto row = [&](Index row, Index offset, Index gap, Index, Index high) {
            const Complex* from = planes + row;
            for (Index at = 0; at < high; at += LANES, from += pitch) {
                Vector block[LANES], cells[LANES][1];
                UNROLL for (Index i = 0; i < LANES; i++) {
                    block[i] = i < some.count ? from[i * plane_size].*part : Vector{};
                    prefetch(y.data + offset + (at + 2 * LANES + i) * gap);
                }
                transpose(block);
                UNROLL for (Index lane = 0; lane < LANES; lane++) cells[lane][0] = block[lane];
                y.from(offset + at * gap, some.first).put(
                    cells, some.count, [&](int lane) INLINED { return lane * gap; },
                    [&](int lane) INLINED { return lane < high - at; });
            }
            if (high > 0 && follows(y.activation))
                activate(y.activation, Runs{y.data + offset, high, gap, some.count});
        };
        each_span(box, plan.output, plan.groups * plan.filters, some.first, row);
    }
};

}  // namespace fourier
