// Stream sends a file of weights to a GPU, in buffers that a shader can bind.
//
//	stream FILE
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/nearmem/nearmem/gpu"
	"github.com/nearmem/nearmem/gpu/vulkan"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: stream FILE")
	}
	d, err := vulkan.Open(vulkan.Options{})
	if err == nil {
		err = errors.Join(stream(context.Background(), d, os.Args[1]), d.Close())
	}
	if err != nil {
		log.Fatal(err)
	}
}

func stream(ctx context.Context, d *gpu.Device, path string) (err error) {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}

	model := d.NewPool() // Closing it frees all of the model's buffers.
	defer func() { err = errors.Join(err, model.Close()) }()
	piece := min(d.Info().Limits.MaxStorageRange, 1<<30)
	for offset := int64(0); offset < info.Size(); offset += piece {
		b, err := model.Alloc(gpu.DeviceLocal, min(piece, info.Size()-offset))
		if err != nil {
			return err
		}
		if _, err := d.UploadFrom(ctx, b, 0, f, offset, b.Size()); err != nil {
			return err
		}
		// An engine would now put b.Handle(), b.Offset() and b.Size() in a descriptor.
	}
	if err := d.Wait(ctx); err != nil {
		return err
	}
	moved := d.Stats().Transfers
	fmt.Printf("%d bytes read, %d of them staged, in %d submits\n", moved.CopiedByCPU, moved.Staged, moved.Submits)
	return nil
}
