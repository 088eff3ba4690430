// Package local has the sources that read the process's own surroundings.
package local

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/secret/tokentext"
	"github.com/sendling/sendling/internal/source"
)

// Drivers returns file, env, command and generated_ca.
func Drivers() []source.Driver {
	return []source.Driver{
		source.NewStringDriver("file", planFile), source.NewStringDriver("env", planEnv), source.NewDriver("command", planCommand),
		source.NewDriver("generated_ca", planGeneratedCA),
	}
}

// planFile accepts a file that is not there, since whatever writes it may start after us.
func planFile(c source.Context, path string) source.Plan {
	switch {
	case path == "":
		c.Fail("no file is named", "give its path")
	case strings.ContainsAny(path, "\r\n\x00") || !tokentext.Expiry(path).IsZero():
		c.Fail("it holds a file's content, not its name", "put the secret in a file, and give that file's path")
		return source.Plan{}
	case strings.HasPrefix(path, "~/"):
		c.Fail("only a shell knows what ~ stands for", "write the whole path")
		return source.Plan{}
	}
	path = c.File(path)
	if _, err := new(filewatch.Snapshot).Read(path); err != nil && path != "" {
		c.Warn(err.Error() + "; the source has no value until the file can be read")
	}
	watcher := c.Files()
	return source.Plan{Gives: source.Text, Follow: func(ctx context.Context, sink source.Sink) {
		read := func(files *filewatch.Snapshot) (ok bool) {
			data, err := files.Read(path)
			sink.Report(source.NewText(tokentext.Trim(data), time.Time{}), err)
			return err == nil
		}
		first := new(filewatch.Snapshot)
		watcher.Follow(ctx, filewatch.Target{Seen: first, Failed: !read(first)}, read)
	}}
}

func planEnv(c source.Context, name string) source.Plan {
	value, set := c.LookupEnv(name)
	text := tokentext.Trim([]byte(value))
	lack, fix := "the environment variable is not set", "set it, or name another"
	if set {
		lack, fix = "the environment variable is empty", "give it the secret as its value"
	}
	switch {
	case name == "" || strings.ContainsAny(name, "$=% {}"):
		// It may be the value, put there by a shell, and so is not quoted.
		c.Fail("this is not the name of an environment variable", "give the name alone, as in {env: API_TOKEN}")
	case text == "" && !c.MayLack():
		c.Fail(lack, fix)
	}
	return source.Plan{Gives: source.Text, Follow: func(_ context.Context, sink source.Sink) {
		if text == "" {
			sink.Withdraw(errors.New(lack))
		} else {
			sink.Set(source.NewText(text, time.Time{}))
		}
	}}
}
