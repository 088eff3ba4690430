package run

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

func findProgram(name, directory string) (string, error) {
	if filepath.Base(name) != name {
		name = resolve(directory, name)
	}
	return exec.LookPath(name)
}

// resolve returns the file that a path in the short file names.
func resolve(directory, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(directory, path)
}

// asOpened returns the file that a process in directory gets, for which two dots do not undo a link.
func asOpened(directory, path string) string {
	if filepath.IsAbs(path) || !strings.Contains(path, "..") {
		return resolve(directory, path)
	}
	return directory + string(filepath.Separator) + path
}

func isRegular(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
