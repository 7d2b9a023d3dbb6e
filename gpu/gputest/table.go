package gputest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/nearmem/nearmem/gpu"
	"github.com/nearmem/nearmem/internal/units"
)

// A Table describes a device to simulate.
type Table struct {
	Info     gpu.Info
	TypeBits uint32 // the memory types that buffers can use, or 0 for all
	Budget   bool   // whether it has VK_EXT_memory_budget
}

const (
	local    = gpu.FlagDeviceLocal
	visible  = gpu.FlagHostVisible
	coherent = gpu.FlagHostCoherent
	cached   = gpu.FlagHostCached
)

func madeUp(name string, kind gpu.Kind, heaps []gpu.Heap, types ...gpu.MemoryType) Table {
	return Table{Budget: true, Info: gpu.Info{Name: name, Kind: kind, Heaps: heaps, Types: types, Limits: gpu.Limits{
		MaxAllocationSize: 2 * units.GiB, MaxAllocationCount: 4096, MaxBufferSize: 2 * units.GiB,
		MaxStorageRange: 2 * units.GiB, OffsetAlign: 16, AtomSize: 64, ImportAlign: 4096,
	}}}
}

// Discrete returns a made-up card with 8 GiB, of which the CPU can map 256 MiB.
func Discrete() Table {
	return madeUp("simulated discrete", gpu.Discrete,
		[]gpu.Heap{{Size: 8 * units.GiB, DeviceLocal: true}, {Size: 16 * units.GiB}, {Size: 256 * units.MiB, DeviceLocal: true}},
		gpu.MemoryType{Heap: 0, Flags: local}, gpu.MemoryType{Heap: 1, Flags: visible | coherent},
		gpu.MemoryType{Heap: 1, Flags: visible | coherent | cached}, gpu.MemoryType{Heap: 2, Flags: local | visible | coherent})
}

// Integrated returns a made-up laptop GPU that shares 8 GiB with the CPU.
func Integrated() Table {
	return madeUp("simulated integrated", gpu.Integrated, []gpu.Heap{{Size: 8 * units.GiB, DeviceLocal: true}},
		gpu.MemoryType{Flags: local}, gpu.MemoryType{Flags: local | visible | coherent | cached})
}

// Mobile returns a made-up phone GPU with 4 GiB that imports nothing, and whose
// cached memory is not coherent.
func Mobile() Table {
	t := madeUp("simulated mobile", gpu.Integrated, []gpu.Heap{{Size: 4 * units.GiB, DeviceLocal: true}},
		gpu.MemoryType{Flags: local | visible | coherent}, gpu.MemoryType{Flags: local | visible | cached})
	t.Budget, t.Info.Limits.ImportAlign, t.Info.Limits.AtomSize, t.Info.Limits.MaxStorageRange = false, 0, 256, 128*units.MiB
	return t
}

// ReadTable reads a table of up to 1 MiB in JSON, such as
//
//	{
//	  "name": "...", "device_type": "discrete",
//	  "heaps": [{"size": 8589934592, "flags": 1}],
//	  "types": [{"heap": 0, "flags": 7}],
//	  "limits": {"maxMemoryAllocationCount": 4096, "nonCoherentAtomSize": 64},
//	  "extensions": ["VK_EXT_memory_budget"],
//	  "vma": {"type_bits": 1}
//	}
//
// Flags, limits and extensions are Vulkan's. A limit that is left out has the
// least value that Vulkan allows.
func ReadTable(r io.Reader) (Table, error) {
	text, err := io.ReadAll(io.LimitReader(r, units.MiB+1))
	if err != nil {
		return Table{}, fmt.Errorf("gputest: read table: %w", err)
	}
	if len(text) > units.MiB {
		return Table{}, fmt.Errorf("gputest: %w: the table is larger than the limit of 1 MiB", gpu.ErrInvalid)
	}
	var file struct {
		Name       string
		DeviceType gpu.Kind `json:"device_type"`
		Heaps      []struct {
			Size  *int64
			Flags int64
		}
		Types      []gpu.MemoryType
		Limits     map[string]float64
		Extensions []string
		VMA        struct {
			TypeBits uint32 `json:"type_bits"`
		}
	}
	if err := json.Unmarshal([]byte(strings.TrimPrefix(string(text), "\ufeff")), &file); err != nil {
		return Table{}, fmt.Errorf("gputest: %w: not a table in JSON and UTF-8: %w", gpu.ErrInvalid, err)
	}
	limit := func(name string, otherwise int64) int64 {
		return cmp.Or(int64(math.Max(math.Min(file.Limits[name], 1<<62), -1)), otherwise)
	}
	t := Table{TypeBits: file.VMA.TypeBits, Budget: slices.Contains(file.Extensions, "VK_EXT_memory_budget")}
	t.Info = gpu.Info{Name: file.Name, Kind: file.DeviceType, Types: file.Types, Limits: gpu.Limits{
		MaxAllocationSize: limit("maxMemoryAllocationSize", units.GiB), MaxAllocationCount: limit("maxMemoryAllocationCount", 4096),
		MaxStorageRange: limit("maxStorageBufferRange", 128*units.MiB),
		OffsetAlign:     limit("minStorageBufferOffsetAlignment", 256), AtomSize: limit("nonCoherentAtomSize", 256),
	}}
	t.Info.Limits.MaxBufferSize = limit("maxBufferSize", t.Info.Limits.MaxAllocationSize)
	if slices.Contains(file.Extensions, "VK_EXT_external_memory_host") {
		t.Info.Limits.ImportAlign = limit("minImportedHostPointerAlignment", 64*units.KiB)
	}
	for i, h := range file.Heaps {
		if h.Size == nil {
			return Table{}, fmt.Errorf("gputest: %w: heap %d has no size", gpu.ErrInvalid, i)
		}
		t.Info.Heaps = append(t.Info.Heaps, gpu.Heap{Size: *h.Size, DeviceLocal: h.Flags&1 != 0})
	}
	return t, t.check()
}

func (t Table) check() error {
	i, l := t.Info, t.Info.Limits
	aligns := func(n int64) bool { return units.PowerOfTwo(n) && n <= 64*units.KiB }
	problem := ""
	switch {
	case len(i.Heaps) < 1 || len(i.Heaps) > 16 || len(i.Types) < 1 || len(i.Types) > 32:
		problem = "want 1 to 16 heaps and 1 to 32 types"
	case !slices.Contains([]gpu.Kind{gpu.Discrete, gpu.Integrated, gpu.Virtual, gpu.CPU, gpu.Other}, i.Kind):
		problem = fmt.Sprintf("the device type %.20q is not discrete, integrated, virtual, cpu or other", i.Kind)
	case slices.ContainsFunc(i.Heaps, func(h gpu.Heap) bool { return h.Size < 0 || h.Size > 1<<50 }):
		problem = "a heap's size is negative or above 1 PiB"
	case slices.ContainsFunc(i.Types, func(m gpu.MemoryType) bool { return m.Heap < 0 || m.Heap >= len(i.Heaps) }):
		problem = "a type names a heap that does not exist"
	case !aligns(l.OffsetAlign) || !aligns(l.AtomSize) || l.ImportAlign != 0 && !aligns(l.ImportAlign):
		problem = "alignments must be powers of two up to 64 KiB"
	case min(l.MaxAllocationSize, l.MaxBufferSize) < units.MiB || l.MaxAllocationCount < 1:
		problem = "the limits must allow an allocation of 1 MiB"
	default:
		return nil
	}
	return fmt.Errorf("gputest: %w: %s", gpu.ErrInvalid, problem)
}
