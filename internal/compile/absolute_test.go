package compile

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestTwoDotsLeadWhereTheSystemTakesThem(t *testing.T) {
	root, err := filepath.EvalSymlinks(t.TempDir())
	if err = errors.Join(err, os.MkdirAll(root+"/real/inner", 0o700), os.Symlink(root+"/real/inner", root+"/link")); err != nil {
		t.Fatal(err)
	}
	t.Chdir(root + "/link")
	if got, _ := Absolute("../token"); got != root+"/real/token" {
		t.Errorf("got %s", got)
	}
}
