#include "base/plan.h"

#include <utility>

bool Task::starts_unpadded() const { return !(before[1] | before[2] | before[3]); }

double Task::activations() const {
    return groups * (1.0 * volume(input) * channels + 1.0 * volume(output) * filters);
}

Box Task::source_of(const Box& box) const {
    Box source;
    for (int axis = 0; axis < AXES; axis++) {
        Index start = box.start[axis], size = box.size[axis], step = stride[axis];
        if (transposed()) {
            source.start[axis] = -floor_div(span(axis) - 1 - start - before[axis], step);
            source.size[axis] = ceil_div(size + span(axis) - 1, step);
        } else {
            source.start[axis] = start * step - before[axis];
            source.size[axis] = (size - 1) * step + span(axis);
        }
    }
    return source;
}

void Plan::cut_tiles(const Index (&grain)[AXES]) {
    Index counts[AXES];  // the grains along each axis: first of the target, in the end of a tile
    for (int axis = 0; axis < AXES; axis++)
        counts[axis] = ceil_div(target_shape()[axis], grain[axis]);
    const Index each_thread = ceil_div(volume(counts), position_parts);
    const Index room = std::clamp<Index>(tile_positions / volume(grain), 1, each_thread);
    // Find the slowest axis whose inner axes fit a tile's room. The outer axes get one grain each.
    int cut = 0;
    Index outer = 1, inner = volume(counts) / counts[0];
    while (inner > room) outer *= std::exchange(counts[cut++], 1), inner /= counts[cut];
    Index pieces = ceil_div(counts[cut], room / inner);
    while (outer * pieces % position_parts && pieces < counts[cut]) pieces++;
    counts[cut] = ceil_div(counts[cut], pieces);
    for (int axis = 0; axis < AXES; axis++)
        tile[axis] = min(counts[axis] * grain[axis], target_shape()[axis]);
}

Index Plan::tiles() const {
    Index count = 1;
    for (int axis = 0; axis < AXES; axis++) count *= ceil_div(target_shape()[axis], tile[axis]);
    return count;
}

Box Plan::tile_at(Index number) const {
    Box box;
    for (int axis = AXES - 1; axis >= 0; axis--) {
        Index whole = target_shape()[axis], count = ceil_div(whole, tile[axis]);
        box.start[axis] = number % count * tile[axis];
        box.size[axis] = min(tile[axis], whole - box.start[axis]);
        number /= count;
    }
    return box;
}

bool Plan::ends_run(Index number) const {
    const Index count = tiles();
    auto owner = [&](Index tile) { return ((tile + 1) * position_parts - 1) / count; };  // `share`
    return owner(number) != owner(number + 1);
}

const char* Method::plan(const Task& task, const Schedule& schedule, Plan& made) const {
    if (!applies(task)) return DOES_NOT_APPLY;
    made = {task, schedule, this};
    made.whole_filter |= task.frozen;
    return complete(made);
}
