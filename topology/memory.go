package topology

// Memory is how much memory this process can count on at one moment.
// A size that cannot be learned is -1.
type Memory struct {
	// Total is the memory of the usable nodes, capped by the cgroup's limit.
	Total int64

	// Available is what could be committed now, counting page cache that the
	// kernel would reclaim, and not counting swap.
	Available int64

	// Cgroup is the room left under the tightest cgroup limit, by the same count.
	Cgroup int64

	// Nodes is what is available on each usable node, by id.
	Nodes map[int]int64
}

// Memory reads the current state of memory. A replayed machine gives the state
// at its capture, and a synthetic one is empty.
func (m *Machine) Memory() Memory {
	mem := Memory{Available: -1, Cgroup: -1, Total: -1, Nodes: map[int]int64{}}
	if m.memory != nil {
		mem = m.memory(m)
	}
	var total, available int64
	for id := range m.MemoryNodes().All() {
		n, _ := m.Node(id)
		if _, ok := mem.Nodes[id]; !ok {
			mem.Nodes[id] = least(n.Memory, mem.Available)
		}
		total, available = sum(total, n.Memory), sum(available, mem.Nodes[id])
	}
	if total > 0 {
		mem.Total = total
	}
	if m.MemoryLimit > 0 {
		mem.Total = least(mem.Total, m.MemoryLimit)
	}
	// The system's own estimate is the better one, unless it counts nodes that
	// this process cannot use.
	if mem.Available < 0 || m.MemoryNodes() != m.nodesWhere(func(n Node) bool { return n.Memory != 0 }) {
		mem.Available = least(mem.Available, available)
	}
	if mem.Available = least(mem.Available, mem.Cgroup); mem.Available > 0 {
		mem.Available = least(mem.Available, mem.Total)
	}
	return mem
}

// least returns the smaller of two sizes, ignoring an unknown one.
func least(a, b int64) int64 {
	if a < 0 || b >= 0 && b < a {
		return b
	}
	return a
}

// sum adds two sizes, and is unknown if either is.
func sum(a, b int64) int64 {
	if a < 0 || b < 0 {
		return -1
	}
	return a + b
}

func (f files) readMemory(m *Machine, g cgroup) Memory {
	info := f.text("proc/meminfo")
	mem := Memory{Total: sizeField(info, "MemTotal"), Available: sizeField(info, "MemAvailable"), Nodes: map[int]int64{}}
	if mem.Available < 0 {
		mem.Available = freeAndCache(info)
	}
	if len(m.Nodes) > 1 || mem.Available < 0 {
		// The kernel holds back some of what it calls free, in proportion to each
		// node's size, and says so only for the whole machine.
		heldBack := max(float64(freeAndCache(info)-mem.Available)/float64(max(mem.Total, 1)), 0)
		for id := range m.MemoryNodes().All() {
			text := f.text(nodeDir(id) + "/meminfo")
			if n := freeAndCache(text); n >= 0 {
				mem.Nodes[id] = max(n-int64(heldBack*float64(sizeField(text, "MemTotal"))), 0)
			}
		}
	}
	_, mem.Cgroup = f.cgroupMemory(g)
	return mem
}

func freeAndCache(meminfo string) int64 {
	return sum(sizeField(meminfo, "MemFree"), fileCache(meminfo, "Active(file)", "Inactive(file)"))
}

func fileCache(text, active, inactive string) int64 {
	return max(sizeField(text, active), 0) + max(sizeField(text, inactive), 0)
}

// cgroupMemory returns the lowest limit on g or its ancestors, or 0, and the
// least room left under any of them, or -1.
func (f files) cgroupMemory(g cgroup) (limit, room int64) {
	const unlimited = 1 << 60 // Version 1 spells "none" as a huge number.
	limit, room = -1, -1
	limitFile, usageFile, prefix := "/memory.limit_in_bytes", "/memory.usage_in_bytes", "total_"
	if g.v2 {
		limitFile, usageFile, prefix = "/memory.max", "/memory.current", ""
	}
	for i, dir := range g.dirs {
		own, ok := f.number(dir + limitFile)
		if !ok || own >= unlimited {
			own = -1
		}
		if !g.v2 && i == len(g.dirs)-1 {
			// Version 1 also tells of ancestors above the mount.
			own = least(own, sizeField(f.text(dir+"/memory.stat"), "hierarchical_memory_limit"))
		}
		if own < 0 {
			continue
		}
		cache := fileCache(f.text(dir+"/memory.stat"), prefix+"active_file", prefix+"inactive_file")
		limit, room = least(limit, own), least(room, min(max(own-f.count(dir+usageFile)+cache, 0), own))
	}
	return max(limit, 0), room
}
