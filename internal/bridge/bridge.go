// Package bridge lets one public package call an unexported function of another,
// so that the function need not join the API for good.
//
// The owner sets each variable in its init. The types cannot be named here without
// an import cycle, so callers assert them once, as they are initialised: a mismatch
// fails every test of the caller.
package bridge

var (
	ReserveNear any // mmap.reserveNear, for numa
	CommitFunc  any // (*mmap.Region).commitFunc, for numa
	NewDevice   any // gpu.newDevice, for vulkan and gputest
)
