package local

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret/tokentext"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/tokenreply"
)

const (
	defaultCommandTimeout = 30 * time.Second
	maxOutputSize         = 1 << 20
	// lingerTime is how long the output may stay open after the program has ended.
	lingerTime = time.Second
)

// command is a program that prints a secret. No message quotes its arguments or its output.
type command struct {
	run              []string
	directory, field string
	timeout          time.Duration
}

func planCommand(c source.Context, cfg *secretsv1.Command) source.Plan {
	cmd := command{
		run: cfg.GetRun(), directory: c.File("."), field: cfg.GetJsonField(), timeout: compile.Duration(cfg.GetTimeout(), defaultCommandTimeout),
	}
	if cmd.timeout <= 0 {
		c.Field("timeout").Fail("no program could finish in this time", "give a longer one, such as 30s")
	}
	tokenreply.CheckField(c.Scope.Field("json_field"), cmd.field)
	checkProgram(c.Field("run"), cmd.run)
	return source.Plan{Gives: source.Text, Fetch: cmd.fetch}
}

func checkProgram(c source.Context, run []string) {
	const fix = "list the program and each argument, as in [gcloud, auth, print-access-token]"
	if len(run) == 0 || run[0] == "" {
		c.Fail("no program is named", fix)
		return
	}
	program := run[0]
	if filepath.Base(program) != program && !filepath.IsAbs(program) {
		program, _ = filepath.Abs(c.File(program)) // On failure it is empty, and so is not found.
	}
	switch _, err := exec.LookPath(program); {
	case err == nil:
	case strings.ContainsAny(run[0], " ="):
		c.Index(0).Fail("there is no such program, and no shell splits it into words or sets variables", fix)
	default:
		c.Index(0).Warn(err.Error() + "; the source has no value until the program can be run")
	}
}

func (c command) fetch(ctx context.Context) (*source.Value, error) {
	started := time.Now()
	output, err := c.output(ctx)
	text := tokentext.Trim(output)
	switch {
	case err != nil:
		return nil, fmt.Errorf("running %s: %w", c.run[0], err)
	case text == "":
		return nil, fmt.Errorf("%s printed nothing", c.run[0])
	case c.field == "":
		return source.NewText(text, time.Time{}), nil
	}
	value, err := tokenreply.Parse([]byte(text), c.field, started)
	if err != nil {
		return nil, fmt.Errorf("the output of %s: %w", c.run[0], err)
	}
	return value, nil
}

// output discards standard error, which may hold a secret.
func (c command) output(ctx context.Context) ([]byte, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, c.timeout, fmt.Errorf("it did not finish within %v", c.timeout))
	defer cancel()
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	stdout := &boundedOutput{abort: abort}
	cmd := exec.CommandContext(ctx, c.run[0], c.run[1:]...)
	cmd.Dir, cmd.Stdout, cmd.WaitDelay = c.directory, stdout, lingerTime
	cancelAsGroup(cmd)
	switch err := cmd.Run(); {
	case err == nil:
		return stdout.data, nil
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case errors.Is(err, exec.ErrWaitDelay):
		_ = cmd.Cancel()
		return nil, errors.New("it left a process behind that holds its output open")
	default:
		return nil, err
	}
}

type boundedOutput struct {
	data  []byte
	abort context.CancelCauseFunc
}

func (b *boundedOutput) Write(p []byte) (int, error) {
	if len(b.data)+len(p) > maxOutputSize {
		err := fmt.Errorf("it printed more than %d MiB", maxOutputSize>>20)
		b.abort(err)
		return 0, err
	}
	b.data = append(b.data, p...)
	return len(p), nil
}
