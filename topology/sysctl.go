package topology

import (
	"cmp"
	"encoding/binary"
	"strconv"
	"strings"
)

// A sysctl returns the raw value of one of macOS's names, or nil.
type sysctl func(name string) []byte

// number reads a value of either width, and gives 0 for a missing one.
func (s sysctl) number(name string) int64 {
	var word [8]byte
	copy(word[:], s(name))
	return max(int64(binary.LittleEndian.Uint64(word[:])), 0)
}

// machine builds a Mac. macOS gives only counts, so CPU ids are made up in its
// own order: slowest cores first, and a core's threads together.
func (s sysctl) machine() *Machine {
	m := &Machine{Model: strings.TrimRight(string(s("machdep.cpu.brand_string")), "\x00")}
	line, next := int(s.number("hw.cachelinesize")), 0
	// An Intel Mac lists how many CPUs share each level of cache, memory first.
	sharers := func(level int) int64 {
		config := s("hw.cacheconfig")
		return sysctl(func(string) []byte { return config[min(8*level, len(config)):] }).number("")
	}
	levels := int(min(s.number("hw.nperflevels"), 8))
	for level := max(levels, 1) - 1; level >= 0; level-- { // Level 0 is the fastest.
		prefix := "hw."
		if levels > 0 {
			prefix = "hw.perflevel" + strconv.Itoa(level) + "."
		}
		n := int(min(s.number(prefix+"logicalcpu"), 4096))
		if n == 0 {
			continue
		}
		first, cpus := next, span(next, next+n)
		next += n
		every := func(size int64) []Set {
			return groupBy(cpus, func(cpu int) int64 { return int64(cpu-first) / max(size, 1) })
		}
		threads := int64(n) / max(s.number(prefix+"physicalcpu"), 1)
		m.Kinds, m.Cores = append(m.Kinds, cpus), append(m.Cores, every(threads)...)
		for _, c := range []struct {
			Cache
			name   string
			shared int64
		}{
			{Cache{Level: 1, Type: DataCache}, "l1dcachesize", threads},
			{Cache{Level: 1, Type: InstructionCache}, "l1icachesize", threads},
			{Cache{Level: 2, Type: UnifiedCache}, "l2cachesize", cmp.Or(s.number(prefix+"cpusperl2"), sharers(2), threads)},
			{Cache{Level: 3, Type: UnifiedCache}, "l3cachesize", cmp.Or(s.number(prefix+"cpusperl3"), sharers(3), int64(n))},
		} {
			for _, set := range every(c.shared) {
				if size := s.number(prefix + c.name); size > 0 {
					m.Caches = append(m.Caches, Cache{c.Level, c.Type, size, line, set})
				}
			}
		}
	}
	if m.CPUs = span(0, next); next == 0 {
		m.warn("sysctl lists no CPUs; assuming a core for each CPU that Go sees")
	} else if packages := int(s.number("hw.packages")); packages > 1 && next%packages == 0 {
		m.Packages = groupBy(m.CPUs, func(cpu int) int { return cpu / (next / packages) })
	}
	m.finish()
	total := cmp.Or(s.number("hw.memsize"), -1)
	m.Nodes[0].Memory = total
	m.memory = func(*Machine) Memory {
		mem := Memory{Total: total, Available: -1, Cgroup: -1, Nodes: map[int]int64{}}
		if percent := s.number("kern.memorystatus_level"); percent > 0 && total > 0 { // What memory_pressure calls free.
			mem.Available = total / 100 * min(percent, 100)
		}
		return mem
	}
	return m
}
