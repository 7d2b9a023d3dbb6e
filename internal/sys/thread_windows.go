package sys

import (
	"fmt"
	"math/bits"
	"unsafe"

	"golang.org/x/sys/windows"
)

// No thread's affinity passes for the process's here, but the main thread cannot
// end, and the runtime parks it for good instead. That does no harm.
func onMainThread() bool { return false }
func threadID() int      { return int(windows.GetCurrentThreadId()) }

// awaitExit waits for the runtime to end a thread whose goroutine has returned.
func awaitExit(id int) {
	if thread, err := windows.OpenThread(windows.SYNCHRONIZE, false, uint32(id)); err == nil { // Or it is gone.
		_, _ = windows.WaitForSingleObject(thread, 20)
		_ = windows.CloseHandle(thread)
	}
}

var setThreadGroupAffinity = Kernel32("SetThreadGroupAffinity")

// SetAffinity confines the calling thread, which must be locked, to the given
// CPUs, numbered 64 to a processor group. A thread belongs to one group, so of
// several it keeps to the one that has most of them.
func SetAffinity(cpus []int) error {
	var affinity struct {
		mask  uint64
		group uint16
		_     [3]uint16
	}
	for group, mask := range bitmask(cpus) {
		if bits.OnesCount64(mask) > bits.OnesCount64(affinity.mask) {
			affinity.mask, affinity.group = mask, uint16(group)
		}
	}
	if ok, _, err := setThreadGroupAffinity.Call(uintptr(windows.CurrentThread()), uintptr(unsafe.Pointer(&affinity)), 0); ok == 0 {
		return fmt.Errorf("SetThreadGroupAffinity: %w", err)
	}
	return nil
}
