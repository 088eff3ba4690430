package compile

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// MaxFileSize bounds a file that configuration names: a key, a CA bundle, a reply's body.
const MaxFileSize = 16 << 20

// writerPatience bounds the wait for a program to open a named pipe. It may then take its time,
// as one that asks for a password does.
const writerPatience = 10 * time.Second

// Absolute is [filepath.Abs] from the real working directory. $PWD may lead there through a
// link, and two dots would then be taken for another folder than the system opens.
func Absolute(path string) (string, error) {
	if directory, err := syscall.Getwd(); err == nil && strings.HasPrefix(filepath.Clean(path), "..") {
		path = filepath.Join(directory, path)
	}
	return filepath.Abs(path)
}

// ReadFile returns a file of at most [MaxFileSize] bytes.
func ReadFile(name string) ([]byte, error) {
	file, err := open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, MaxFileSize+1))
	if len(data) > MaxFileSize {
		return nil, fmt.Errorf("%s is larger than %d MiB", name, MaxFileSize>>20)
	}
	return data, err
}

func open(name string) (*os.File, error) {
	if info, err := os.Stat(name); err == nil && info.Mode().Type() == fs.ModeNamedPipe {
		return openPipe(name, writerPatience)
	}
	return os.Open(name)
}

// openPipe gives up on a pipe without a writer, which would hold up all configuration for good.
func openPipe(name string, patience time.Duration) (*os.File, error) {
	type outcome struct {
		file *os.File
		err  error
	}
	opened, abandoned := make(chan outcome), make(chan struct{})
	go func() {
		file, err := os.Open(name)
		select {
		case opened <- outcome{file, err}:
		case <-abandoned:
			file.Close()
		}
	}()
	select {
	case o := <-opened:
		return o.file, o.err
	case <-time.After(patience):
		close(abandoned)
		// Only a writer ends the goroutine's wait.
		if writer, err := os.OpenFile(name, os.O_WRONLY|syscall.O_NONBLOCK, 0); err == nil {
			writer.Close()
		}
		return nil, fmt.Errorf("%s is a pipe, and no program opened it for writing within %v", name, patience)
	}
}
