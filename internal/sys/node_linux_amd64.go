package sys

import "github.com/klauspost/cpuid/v2"

// FastNode returns a function that reads the caller's node without a system
// call, or nil if the processor has no way to.
func FastNode() func() int {
	// Linux keeps node<<12 | cpu in the register that both instructions read.
	switch {
	case hasRDPID():
		return func() int { return int(rdpid() >> 12) }
	case cpuid.CPU.Has(cpuid.RDTSCP):
		return func() int { return int(rdtscp() >> 12) }
	}
	return nil
}

func hasRDPID() bool
func rdpid() uint32
func rdtscp() uint32
