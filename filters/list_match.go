package filters

import (
	"github.com/sendling/sendling/internal/extension"
)

func matchList() []extension.Extension {
	return []extension.Extension{}
}
