// Ownstorage puts a pool over storage that nearmem knows nothing of. Here that is
// a file; with CUDA or Level Zero the chunk would be a device pointer.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/nearmem/nearmem/alloc/pool"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() (err error) {
	p, err := pool.New(pool.Storage[*os.File]{
		Alloc: func(r pool.Request) (*os.File, error) {
			f, err := os.CreateTemp("", "chunk")
			if err != nil {
				return nil, err
			}
			if err := f.Truncate(r.Size); err != nil {
				// An error that matches ErrNoMemory makes the pool trim itself and try again.
				return nil, errors.Join(pool.ErrNoMemory, err, f.Close(), os.Remove(f.Name()))
			}
			return f, nil
		},
		Free: func(f *os.File) error { return errors.Join(f.Close(), os.Remove(f.Name())) },
	}, pool.Options{Step: 512, Limit: 64 << 20})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.Close()) }()

	for _, record := range []string{"first", "second"} {
		s, err := p.Alloc(int64(len(record)))
		if err != nil {
			return err
		}
		file, offset, size := s.Range()
		if _, err := file.WriteAt([]byte(record), offset); err != nil {
			return err
		}
		fmt.Println(size, "bytes, on a sector:", offset%512 == 0)
	}
	fmt.Println("chunks:", p.Stats().Total.Chunks)
	return p.FreeAll()
}
