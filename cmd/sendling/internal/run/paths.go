package run

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/sendling/sendling/internal/userpath"
)

func findProgram(name, directory string) (string, error) {
	if filepath.Base(name) != name {
		name = userpath.Resolve(directory, name)
	}
	return exec.LookPath(name)
}

// asOpened returns the file that a process in directory gets, for which two dots do not undo a link.
func asOpened(directory, path string) string {
	if filepath.IsAbs(path) || !strings.Contains(path, "..") {
		return userpath.Resolve(directory, path)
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
