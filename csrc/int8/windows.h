// Copying the window of each position into one row of a tile: tap by tap, with its channels.
#pragma once

#include "int8/method.h"

class Windows {
  public:
    Windows(const Task& task, Index channels, Index pitch)
        : task(task), source(task, SIGNED_X), channels(channels), pitch(pitch),
          cell(task.groups * task.channels) {
        const Index before = task.before[3], step = task.stride[3];
        inner_first = ceil_div(before, step);
        inner_end = floor_div(task.input[3] + before - task.span(3), step) + 1;
        is_one_run = channels == cell && task.dilation[3] == 1;
    }

    // `x` points to the first of the channels.
    void copy(Byte* tile, const Byte* x, Range positions) const {
        const Index* shape = task.output;
        const Index line_bytes = task.kernel[3] * channels;
        if (task.taps() * channels < pitch)
            for (Index row = 1; row <= positions.count; row++)
                pad(tile + row * pitch - 8, 8);
        for (Index at = positions.first, end = at + positions.count, count; at < end; at += count) {
            const Index line = at / shape[3], plane = line / shape[2], sample = plane / shape[1];
            count = min(end - at, shape[3] - at % shape[3]);
            Byte* to = tile + (at - positions.first) * pitch;
            for (Index i = 0; i < task.kernel[1]; i++)
                for (Index j = 0; j < task.kernel[2]; j++, to += line_bytes) {
                    const Index d = place(1, plane % shape[1], i), h = place(2, line % shape[2], j);
                    if (is_inside(1, d) && is_inside(2, h)) {
                        const Index number = (sample * task.input[1] + d) * task.input[2] + h;
                        copy_line(to, x + number * task.input[3] * cell, {at % shape[3], count});
                    } else {
                        for (Index row = 0; row < count; row++) pad(to + row * pitch, line_bytes);
                    }
                }
        }
    }

    double copies_for_each_position() const {
        return task.taps() / (is_one_run ? task.kernel[3] : 1);
    }

  private:
    const Task& task;
    const Source source;
    const Index channels, pitch, cell;
    Index inner_first, inner_end;  // the positions of a line whose windows meet no padding
    bool is_one_run;               // the taps of a line are neighbours in x

    INLINE Index place(int axis, Index position, Index tap) const {
        return position * task.stride[axis] + tap * task.dilation[axis] - task.before[axis];
    }

    INLINE bool is_inside(int axis, Index at) const { return 0 <= at && at < task.input[axis]; }

    INLINE void pad(Byte* to, Index bytes) const { std::memset(to, source.zero, bytes); }

    // Copies the taps that some neighbouring positions have in one line of x.
    void copy_line(Byte* to, const Byte* line, Range positions) const {
        const Index taps = task.kernel[3], end = positions.first + positions.count;
        for (Index at = positions.first, count; at < end; at += count, to += count * pitch) {
            const bool is_inner = inner_first <= at && at < inner_end;
            count = is_inner ? min(end, inner_end) - at : 1;
            for (Index tap = 0, together; tap < taps; tap += together) {
                const Index w = place(3, at, tap);
                together = is_one_run && is_inside(3, w) ? min(taps - tap, task.input[3] - w) : 1;
                if (!is_inside(3, w)) pad(to + tap * channels, channels);
                else Copy{to + tap * channels, pitch, line + w * cell, task.stride[3] * cell, count,
                          together * channels}.run(source.flip);
            }
        }
    }
};
