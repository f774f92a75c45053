//! What goes into a projection's product, and what comes free with it.

use candle_core::{Device, Result, Tensor, bail};
use hybrid_ops::kernels::Scaled;
use hybrid_ops::kernels::fp8::{self, Form, Format, Fp8Matrix, Target};

use crate::model::declaration::Adapted;
use crate::model::pass::Pass;

/// An activation or its gradient, `[tokens, columns]`, laid out for the projection that will read it. Any tensor will
/// do, but a kernel that writes into [`Self::empty`] or [`Self::in_forms`] saves the projection a pass over it.
pub(in crate::model) struct Operand {
    /// Without rows, if its reader asked for FP8 alone.
    pub values: Tensor,
    /// Under LoRA: the same rows, each followed by free columns for the adapters.
    with_adapter_columns: Option<Tensor>,
    fp8: Option<Fp8Matrix>,
}

/// What the reader of an operand needs of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::model) struct Forms {
    pub values: bool,
    pub fp8: Option<Form>,
}

impl Forms {
    pub const PLAIN: Self = Self { values: true, fp8: None };

    /// For the gradient of the residual stream, which the last projection of the branch below will read.
    pub fn of_stream_gradient(pass: &Pass) -> Self {
        let form = Form { format: Format::E5M2, rows: true, transposed: !pass.has_adapters };
        Self { values: true, fp8: pass.fp8.as_ref().map(|_| form) }
    }

    /// For two readers, which want the same if they want FP8.
    pub fn and(self, other: Self) -> Self {
        Self { values: self.values || other.values, fp8: self.fp8.or(other.fp8) }
    }
}

impl From<Tensor> for Operand {
    fn from(values: Tensor) -> Self {
        Self { values, with_adapter_columns: None, fp8: None }
    }
}

impl Operand {
    pub fn empty(pass: &Pass, columns: usize) -> Result<Self> {
        if !pass.has_adapters {
            return pass.activation(columns).map(Self::from);
        }
        let whole = pass.activation(columns + Adapted::MOST_JOINED)?;
        Ok(Self { values: whole.narrow(1, 0, columns)?, with_adapter_columns: Some(whole), fp8: None })
    }

    /// Unwritten. An op is to write all of its [`Self::target`].
    pub fn in_forms(pass: &Pass, columns: usize, forms: Forms) -> Result<Self> {
        let Some(form) = forms.fp8 else { return Self::empty(pass, columns) };
        let values = match forms.values {
            true => pass.activation(columns)?,
            false => Tensor::zeros((0, columns), pass.compute.dtype, &Device::Cpu)?,
        };
        Ok(Self { fp8: Some(empty_fp8(pass, form, [pass.documents.tokens(), columns])?), ..values.into() })
    }

    pub fn target(&self) -> Target<'_> {
        let has_values = self.fp8.is_none() || self.values.elem_count() > 0;
        Target { values: has_values.then_some(&self.values), fp8: self.fp8.as_ref() }
    }

    /// The same for one more projection: the room for adapters serves only one.
    pub fn shared(&self) -> Self {
        Self { values: self.values.clone(), with_adapter_columns: None, fp8: self.fp8.clone() }
    }

    /// What its kernel wrote, or else its values rounded now.
    pub fn fp8(&self, pass: &Pass, form: Form) -> Result<Fp8Matrix> {
        if let Some(written) = self.fp8.as_ref().filter(|written| written.has(form)) {
            return Ok(written.clone());
        }
        let rounded = empty_fp8(pass, form, self.values.dims2()?.into())?;
        fp8::quantise(pass.kernels(), &self.values, &rounded).map(|()| rounded)
    }

    /// The values with `extra` unwritten columns after each row, if it has the room.
    pub(super) fn widened(&self, extra: usize) -> Result<Option<Tensor>> {
        let whole = self.with_adapter_columns.as_ref().filter(|_| extra <= Adapted::MOST_JOINED);
        whole.map(|whole| whole.narrow(1, 0, self.values.dim(1)? + extra)).transpose()
    }
}

pub(in crate::model) fn empty_fp8(pass: &Pass, form: Form, dims: [usize; 2]) -> Result<Fp8Matrix> {
    let Some(records) = &pass.fp8 else { bail!("this pass does not compute in FP8") };
    Fp8Matrix::empty(form, dims, records, &pass.compute.device)
}

/// `scale * product + plus`. It is how a sublayer's last product also makes the residual connection.
#[derive(Clone, Copy)]
pub(in crate::model) struct Epilogue<'a> {
    pub scale: f64,
    pub plus: Option<Scaled<'a>>,
}

impl Epilogue<'_> {
    pub const NONE: Self = Self { scale: 1.0, plus: None };
}
