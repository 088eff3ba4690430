package filters

import (
	"github.com/sendling/sendling/internal/extension"
)

func loginList() []extension.Extension {
	return []extension.Extension{}
}
